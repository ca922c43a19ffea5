// Texts to the tokens that `onnxpress run` makes of them. This file imports nothing, so any page can use a copy.
// Transformers.js cuts a text after it has added the special tokens, which loses the last of them, and all of a pair's
// second text if the first is long. So it only splits each text here; the cutting and joining are Python's.
const LABEL_PROMPT = (label) => `This is a photo of ${label}.`;
const FIELDS = /\{query\}|\{document\}/g;
const LONGEST_CHARACTER = 4; // in bytes, and so in tokens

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
// from, else null), and for each text whether it was `cut`.
export class TextTokenizer {
  // `settings` is `text` in demo/model.json.
  constructor(tokenizer, settings = {}) {
    if (!tokenizer._tokenizerJSON || !tokenizer._tokenizer) throw new Error("tokens.js needs Transformers.js 4.");
    // Python reads tokenizer.json alone, and these come from tokenizer_config.json.
    Object.assign(tokenizer._tokenizer, { remove_space: false, do_lowercase_and_remove_accent: false });
    const { post_processor, padding } = tokenizer._tokenizerJSON;
    const processors = post_processor?.processors ?? (post_processor ? [post_processor] : []);
    this.tokenizer = tokenizer;
    this.settings = { max_length: tokenizer.model_max_length, prefix: "", pad_id: 0, ...settings };
    this.layouts = processors.map(layouts).find(Boolean) ?? { single: [FIRST], pair: [FIRST, SECOND] };
    this.trimsOffsets = processors.some((processor) => processor.trim_offsets);
    this.fixedLength = padding?.strategy?.Fixed ?? 0;
  }

  tokenize(text, pair = null) {
    const { prefix, lower_case, prompt, max_length } = this.settings;
    const texts = [prefix + text, ...(pair === null ? [] : [pair])].map((part) => (lower_case ? part.toLowerCase() : part));
    if (prompt) return this.#inPrompt(texts[0], texts[1] ?? "");
    const layout = pair === null ? this.layouts.single : this.layouts.pair, parts = texts.map((part) => this.#split(part));
    const kept = longestFirst(parts.map((part) => part.length), max_length - layout.flatMap(({ ids }) => ids ?? []).length);
    const cut = parts.map((part, at) => part.length > kept[at]);
    return { ...joined(layout, parts.map((part, at) => part.slice(0, kept[at]))), cut };
  }

  // For a model that continues a text. Its end matters most, so one that is too long is refused and not cut.
  prompt(text) {
    const { chat_prompt, max_length } = this.settings;
    const row = chat_prompt ? plain(this.#split(chat_prompt.replaceAll("{text}", () => text))) : this.tokenize(text);
    if (row.cut[0] || row.ids.length > max_length) {
      throw new Error(`The prompt is longer than the model's ${max_length.toLocaleString("en")} tokens. Shorten it.`);
    }
    return row;
  }

  // For a model that chooses among labels for an image.
  label(label) {
    return this.tokenize(LABEL_PROMPT(label));
  }

  // The graph's inputs for some rows, padded. `Tensor` is Transformers.js's.
  feed(rows, Tensor) {
    const { pad_id, pad_left } = this.settings;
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
    };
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

  // `text` up to its token number `count`. Transformers.js gives no offsets, so the tokens before it are decoded.
  #before(count, ids, text) {
    if (count >= ids.length) return text;
    if (count <= 0) return "";
    const decoded = (from, to) => this.tokenizer.decode(ids.slice(from, to), { clean_up_tokenization_spaces: false });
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

const plain = (ids) => ({ ...joined([FIRST], [ids]), cut: [false] });
