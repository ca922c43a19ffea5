// Texts to the tokens that `onnxpress run` makes of them. This file imports nothing, so any page can use a copy.
// Transformers.js cuts a text after it has added the special tokens, which loses the last of them, and all of a pair's
// second text if the first is long. So it only splits each text here; the cutting and joining are Python's.
const FIELDS = /\{query\}|\{document\}/g;
export const LONGEST_CHARACTER = 4; // in bytes, and so in tokens

// Makes a bundle's tokenizer, and so the pipeline that holds it, cut and join texts as Python does.
export function tokenizeLikePython(tokenizer) {
  const encoder = new TextTokenizer(tokenizer), stock = tokenizer._encode_plus.bind(tokenizer);
  tokenizer.config.add_bos_token = true; // without it, the pipeline that generates text adds no special token at all
  tokenizer._encode_plus = (text, options = {}) => {
    if (options.add_special_tokens === false) return stock(text, options);
    const { ids, types } = encoder.tokenize(text, options.text_pair);
    const typed = options.return_token_type_ids ?? tokenizer.config.model_input_names?.includes("token_type_ids");
    return { input_ids: ids, attention_mask: ids.map(() => 1), ...(typed && { token_type_ids: types }) };
  };
}

// Its methods give rows. A row has, for each token, `ids`, `types` and `sequences` (0 or 1 for the text that it is
// from, else null), and for each text whether it was `cut`. Its first `unpooled` tokens stay out of an embedding.
export class TextTokenizer {
  // `settings` is the bundle's tokens.json or, in a bundle for the web, `text` in demo/model.json.
  constructor(tokenizer, settings = {}) {
    if (!tokenizer._tokenizerJSON || !tokenizer._tokenizer) throw new Error("tokens.js needs Transformers.js 4.");
    // Python reads tokenizer.json alone, and these come from tokenizer_config.json.
    Object.assign(tokenizer._tokenizer, { remove_space: false, do_lowercase_and_remove_accent: false });
    const { post_processor, padding, added_tokens } = tokenizer._tokenizerJSON;
    const processors = post_processor?.processors ?? (post_processor ? [post_processor] : []);
    this.tokenizer = tokenizer;
    const stored = { max_length: tokenizer.model_max_length, truncate_left: tokenizer.config.truncation_side === "left" };
    this.settings = { ...stored, prefix: "", pad_id: 0, pools_prompt: true, ...settings };
    this.specialIds = new Set(added_tokens.filter(({ special }) => special).map(({ id }) => id));
    this.layouts = processors.map(layouts).find(Boolean) ?? { single: [FIRST], pair: [FIRST, SECOND] };
    this.trimsOffsets = processors.some((processor) => processor.trim_offsets);
    this.fixedLength = padding?.strategy?.Fixed ?? 0;
  }

  // `prefix` is the text of one of the settings' `prompts`. Without it, the model's default prompt is used.
  tokenize(text, pair = null, prefix = null) {
    prefix ??= this.settings.prefix;
    const row = this.#row(text, pair, prefix);
    if (this.settings.pools_prompt || !prefix) return row;
    const { ids } = this.#row("", null, prefix); // this is how sentence-transformers counts a prompt's tokens
    return { ...row, unpooled: ids.length - this.specialIds.has(ids.at(-1)) };
  }

  // Whether `text` has a letter that a trimmed vocabulary was not kept for, so that its tokens may have changed.
  hasOtherAlphabet(text) {
    const { alphabet } = this.settings, { normalizer } = this.tokenizer._tokenizer, cased = this.#cased(text);
    return alphabet != null && new RegExp(`(?![${alphabet}])[\\p{L}\\p{M}]`, "u").test(normalizer ? normalizer(cased) : cased);
  }

  // All of `text`, in overlapping `rows` that each fit the model and start `step` tokens after the one before.
  // The question, if any, leads each row. It may fill half of one, and is `cut` if it is longer.
  windows(text, question = null) {
    const { max_length } = this.settings, ids = this.#split(text), asked = this.#split(question ?? "");
    const lead = this.#wholeCharacters(asked, Math.floor(max_length / 2));
    const layout = question === null ? this.layouts.single : this.layouts.pair;
    const room = max_length - specialCount(layout) - lead.length;
    const step = Math.max(room - this.#needed("overlap"), 1), rows = [];
    for (let start = 0; !rows.length || start - step + room < ids.length; start += step) {
      const part = ids.slice(start, start + room);
      rows.push(joined(layout, question === null ? [part] : [lead, part]));
    }
    return { rows, step, cut: lead.length < asked.length };
  }

  // For a model that continues a text. Its end matters most, so one that is too long is refused and not cut.
  prompt(text) {
    const { chat_template, max_length } = this.settings;
    const row = chat_template ? plain(this.#chat([{ role: "user", content: text }])) : this.tokenize(text);
    if (row.cut[0] || row.ids.length > max_length) {
      throw new Error(`The prompt is longer than the model's ${max_length.toLocaleString("en")} tokens. Shorten it.`);
    }
    return row;
  }

  // For a model that chooses among labels for an image.
  label(label) {
    return this.tokenize(this.#templated(label));
  }

  // For a model that says whether a text entails a label. Only the text is ever cut.
  hypothesis(text, label) {
    const { max_length, truncate_left } = this.settings, ids = this.#split(text), claim = this.#split(this.#templated(label));
    const room = max_length - specialCount(this.layouts.pair) - claim.length;
    if (room < 1) throw new Error(`A label fills the model's ${max_length} tokens. Shorten it.`);
    const kept = truncate_left ? ids.slice(-room) : ids.slice(0, room);
    return { ...joined(this.layouts.pair, [kept, claim]), cut: [ids.length > room, false] };
  }

  // The graph's inputs for some rows, padded. `Tensor` is Transformers.js's.
  feed(rows, Tensor) {
    const { pad_id, pad_left, pools_prompt } = this.settings;
    const width = Math.max(this.fixedLength, 1, ...rows.map((row) => row.ids.length));
    const tensor = (read, filler, fillerAfter = () => filler) => {
      const padded = rows.flatMap((row) => {
        const padding = Array(width - row.ids.length).fill(pad_left ? filler : fillerAfter(row));
        return pad_left ? padding.concat(read(row)) : read(row).concat(padding);
      });
      return new Tensor("int64", BigInt64Array.from(padded, BigInt), [rows.length, width]);
    };
    return {
      input_ids: tensor((row) => row.ids, pad_id),
      attention_mask: tensor((row) => row.ids.map(() => 1), 0),
      token_type_ids: tensor((row) => row.types, 0),
      position_ids: tensor((row) => [...row.ids.keys()], 0, (row) => Math.max(row.ids.length - 1, 0)),
      ...(!pools_prompt && { pooling_mask: tensor((row) => row.ids.map((_, at) => Number(at >= (row.unpooled ?? 0))), 0) }),
    };
  }

  #row(text, pair, prefix) {
    const { message_format, prompt, max_length, truncate_left } = this.settings;
    if (message_format) return this.#asMessages(pair === null ? [text] : [text, pair], prefix);
    const texts = [prefix + text, ...(pair === null ? [] : [pair])].map((part) => this.#cased(part));
    if (prompt) return this.#inPrompt(texts[0], texts[1] ?? "");
    const layout = pair === null ? this.layouts.single : this.layouts.pair, parts = texts.map((part) => this.#split(part));
    const kept = longestFirst(parts.map((part) => part.length), max_length - specialCount(layout));
    const shortened = parts.map((part, at) => (truncate_left ? part.slice(Math.max(part.length - kept[at], 0)) : part.slice(0, kept[at])));
    return { ...joined(layout, shortened), cut: parts.map((part, at) => part.length > kept[at]) };
  }

  #needed(name) {
    if (this.settings[name] === undefined) throw new Error(`The settings have no ${name}. Pass those of a bundle whose task uses one.`);
    return this.settings[name];
  }

  #templated(label) {
    return this.#needed("template").split("{}").join(label);
  }

  #cased(text) {
    return this.settings.lower_case ? text.toLowerCase() : text;
  }

  // A template spells out its own special tokens.
  #chat(messages) {
    const { chat_template, chat_variables, control_tokens = [] } = this.settings;
    // Python encodes such a token as plain text, which Transformers.js cannot do.
    const spelled = control_tokens.find((token) => JSON.stringify(messages).includes(JSON.stringify(token).slice(1, -1)));
    if (spelled) throw new Error(`The text holds ${spelled}, which would pass for the chat template's own token. Remove it.`);
    return this.#split(this.#cased(this.tokenizer.apply_chat_template(messages, { ...chat_variables, chat_template, tokenize: false })));
  }

  // As sentence-transformers does it: a text that is cut keeps the template's end, where the answer is read.
  #asMessages(texts, system) {
    const { message_format, max_length, truncate_left } = this.settings;
    const roles = texts.length === 1 ? ["user"] : ["query", "document"];
    const message = (role, text) => ({ role, content: message_format === "flat" ? text : [{ type: "text", text }] });
    const filled = (textAt) => this.#chat([...(system ? [message("system", system)] : []), ...roles.map((role, at) => message(role, textAt(at)))]);
    const ids = filled((at) => texts[at]);
    if (ids.length <= max_length) return { ...plain(ids), cut: texts.map(() => false) };
    // The text at the end that is cut gives way first. The other loses some only if it is too long by itself.
    const first = truncate_left ? 0 : texts.length - 1;
    const cut = texts.map((_, own) => own === first || filled((at) => (at === own ? texts[at] : "")).length > max_length);
    if (truncate_left) return { ...plain(ids.slice(-max_length)), cut };
    const [ending, other] = ["0", "1 2 3 4"].map((text) => filled(() => text).slice(0, max_length).reverse());
    const shared = Math.max(ending.slice(0, other.length).findIndex((id, at) => id !== other[at]), 0);
    return { ...plain([...ids.slice(0, max_length - shared), ...ending.slice(0, shared).reverse()]), cut };
  }

  #split(text) {
    return this.tokenizer.encode(text.replace(/\p{Surrogate}/gu, "?"), { add_special_tokens: false });
  }

  // A language model ranks by reading both texts inside a prompt, whose own words are all kept.
  #inPrompt(query, document) {
    const { prompt, max_length } = this.settings, texts = [query, document];
    const filled = (parts) => this.#split(prompt.replace(FIELDS, (field) => parts[field === "{query}" ? 0 : 1]));
    let ids = filled(texts), kept = texts;
    if (ids.length > max_length) {
      const tokens = texts.map((text) => this.#split(text));
      let room = max_length - filled(["", ""]).length;
      if (room < 2) throw new Error(`The prompt alone fills the model's ${max_length} tokens.`);
      while (ids.length > max_length) { // tokens can split where a text meets the prompt
        // The document gives way first, but keeps half the room.
        const forQuery = Math.min(tokens[0].length, Math.max(room - tokens[1].length, Math.floor(room / 2)));
        kept = [forQuery, room - forQuery].map((count, at) => this.#before(count, tokens[at], texts[at]));
        ids = filled(kept);
        room -= Math.max(ids.length - max_length, 1);
      }
    }
    return { ...plain(ids), cut: kept.map((part, at) => part !== texts[at]) };
  }

  #decoded(ids) {
    return this.tokenizer.decode(ids, { clean_up_tokenization_spaces: false });
  }

  // The first `count` tokens, or fewer if those would end in half a character.
  #wholeCharacters(ids, count) {
    if (count >= ids.length) return ids;
    const head = this.#decoded(ids.slice(0, count)), whole = head.replace(/\uFFFD+$/, "");
    const isHalved = whole !== head && !this.#decoded(ids.slice(0, count + LONGEST_CHARACTER)).startsWith(head);
    return (isHalved ? this.#split(whole) : ids).slice(0, count);
  }

  // `text` up to its token number `count`. Transformers.js gives no offsets, so the tokens before it are decoded.
  #before(count, ids, text) {
    if (count >= ids.length) return text;
    if (count <= 0) return "";
    const decoded = (from, to) => this.#decoded(ids.slice(from, to));
    let head = decoded(0, count);
    if (!decoded(0, count + LONGEST_CHARACTER).startsWith(head)) head = head.replace(/\uFFFD+$/, ""); // half a character
    if (this.trimsOffsets) head += decoded(count, count + 1).match(/^ */)[0];
    // A tokenizer may compose characters and add a space in front, so the two are matched by what those leave alone.
    const size = (part) => part.normalize("NFKD").replace(/\s/g, "").length;
    let left = size(head), end = 0;
    for (const character of text) {
      if (left <= 0) break;
      [left, end] = [left - size(character), end + character.length];
    }
    const spaces = (part) => part.length - part.trimStart().length;
    return text.slice(0, end + Math.min(head.length - head.trimEnd().length, spaces(text.slice(end))));
  }
}

// How many tokens each text keeps. The longer gives way first; if both must, it gets the odd token.
function longestFirst([first, second], room) {
  if (second === undefined) return [room];
  const shorter = Math.min(first, second, Math.floor(room / 2));
  return first > second ? [room - shorter, shorter] : [shorter, room - shorter];
}

const FIRST = { sequence: 0, type: 0 }, SECOND = { sequence: 1, type: 1 };

// Where one of tokenizer.json's post-processors puts the texts and its special tokens, if it has any.
function layouts({ type, single, pair, special_tokens, cls, sep }) {
  if (type === "TemplateProcessing") {
    const piece = ({ SpecialToken: special, Sequence: text }) =>
      special
        ? { ids: special_tokens[special.id].ids, type: special.type_id }
        : { sequence: text.id === "A" ? 0 : 1, type: text.type_id };
    return { single: single.map(piece), pair: pair.map(piece) };
  }
  if (!cls) return null;
  const end = { ids: [sep[1]], type: 0 }, first = [{ ids: [cls[1]], type: 0 }, FIRST, end];
  const second = type === "RobertaProcessing" ? [end, { ...SECOND, type: 0 }, end] : [SECOND, { ...end, type: 1 }];
  return { single: first, pair: [...first, ...second] };
}

function joined(layout, parts) {
  const each = (value) => layout.flatMap((piece) => (piece.ids ?? parts[piece.sequence]).map((id) => value(id, piece)));
  return { ids: each((id) => id), types: each((_, { type }) => type), sequences: each((_, { sequence }) => sequence ?? null) };
}

const specialCount = (layout) => layout.flatMap(({ ids }) => ids ?? []).length;
const plain = (ids) => ({ ...joined([FIRST], [ids]), cut: [false] });
