// The tasks that take one pass through one graph. They read its outputs as `onnxpress run` does, which the stock
// pipelines do not: those ignore the bundle's own pooling, give no places in the text, and know only listed models.
import { spell } from "./pieces.js";
import { ACTIVATIONS, argmax, classes, labelName, sigmoid, softmax, top } from "./scores.js";
import { bestAnswer, entities, placeTokens, wordStarts } from "./spans.js";
import { TextTokenizer } from "./tokens.js";
import { joinEntities, joinValues, refuseTooLong } from "./windows.js";

export class Encoder {
  static async load(library, folder, options, { text, decisions }) {
    const [model, prepare] = await Promise.all([
      library.PreTrainedModel.from_pretrained(folder, options),
      (text ? library.AutoTokenizer : library.AutoImageProcessor).from_pretrained(folder),
    ]);
    const tokens = text && new TextTokenizer(prepare, text);
    return Object.assign(new Encoder(), { library, model, prepare, text, decisions, tokens });
  }

  async answer(task, inputs, show) {
    [this.cut, this.show] = [false, show];
    const answer = await task(this, inputs);
    const isForeign = this.tokens && Object.values(inputs).flat().some((text) => this.tokens.hasOtherAlphabet(text));
    const warning = isForeign && "The input has letters outside this model's trimmed vocabulary, so the answer may differ from the original's.";
    return { ...answer, cutTo: this.cut && this.text, warning };
  }

  // The graph's outputs, and the row of tokens that it read.
  readText(text, pair, prefix) {
    return this.readRow(this.tokens.tokenize(text, pair, prefix));
  }

  async readRow(row) {
    this.cut ||= row.cut.includes(true);
    return { ...(await this.#run(row)), ...row };
  }

  // For each token of `text` that was read: what `pick` takes for it from each window's outputs, and where it is.
  async readTokens(text, question, pick) {
    const texts = question === null ? [text] : [question, text];
    refuseTooLong(texts, this.decisions.most_characters);
    const single = this.tokens.tokenize(...texts);
    const windows = single.cut.includes(true) ? this.tokens.windows(text, question) : { rows: [single], step: 0, cut: false };
    const parts = [];
    for (const [number, row] of windows.rows.entries()) {
      if (number) this.show({ note: `Reading part ${number + 1} of ${windows.rows.length}…` });
      const picked = pick(await this.#run(row)), values = picked.filter((_, at) => row.sequences[at] === texts.length - 1);
      parts.push({ first: number * windows.step, values, opening: picked[0] });
    }
    const tokens = spell(this.prepare, text).slice(0, parts.at(-1).first + parts.at(-1).values.length), places = placeTokens(text, tokens);
    return { parts, tokens, places, isQuestionCut: windows.cut };
  }

  #run(row) {
    return this.model(this.tokens.feed([row], this.library.Tensor));
  }

  // `sizeFor` takes the processor's settings and the image, and gives the size to use in place of the processor's.
  async readImage(file, sizeFor) {
    const image = await this.library.RawImage.fromBlob(file).catch(() => {
      throw new Error(`${file.name} is not an image that this browser can read.`);
    });
    if (sizeFor) this.prepare.size = sizeFor(this.prepare.config, image);
    return this.model(await this.prepare(image.rgb()));
  }

  classes({ logits }) {
    return classes(logits.data, this.model.config, this.decisions.activation);
  }

  unread(what) {
    return `The ${this.text.truncate_left ? "start" : "end"} of the ${what} was not read.`;
  }
}

export const ENCODER_TASKS = {
  "text-classification": async (encoder, { text, prompt }) => encoder.classes(await encoder.readText(text, null, prompt)),
  "image-classification": async (encoder, { images }) => encoder.classes(await encoder.readImage(images[0])),

  async "token-classification"(encoder, { text }) {
    const tag = (row) => ({ label: labelName(encoder.model.config, argmax(row)), share: softmax(row)[argmax(row)] });
    const { parts, tokens, places } = await encoder.readTokens(text, null, ({ logits }) => logits.tolist()[0].map(tag));
    const starts = new Set(wordStarts(text, tokens, places, encoder.text.spaces_start_words));
    const spans = joinEntities(parts.map(({ first, values }) =>
      entities(places.slice(first, first + values.length), values, [...values.keys()].filter((at) => (first && !at) || starts.has(first + at)))));
    return { text, spans, note: !spans.length && "Nothing was found." };
  },

  async "question-answering"(encoder, { question, context }) {
    const both = ({ start_logits, end_logits }) => Array.from(start_logits.data, (start, at) => [start, end_logits.data[at]]);
    const { parts, places, isQuestionCut } = await encoder.readTokens(context, question, both);
    const values = joinValues(parts);
    // A model says "no answer" at a window's first token. The window that says so least takes its share of the softmax.
    const none = parts.map(({ opening }) => opening).reduce((a, b) => (b[0] + b[1] < a[0] + a[1] ? b : a));
    const span = values.length && bestAnswer(places, encoder.decisions.longest_answer, ...[0, 1].map((side) => softmax([none, ...values].map((pair) => pair[side])).slice(1)));
    if (!span) return { note: "No answer was found." };
    const note = [`Score: ${span.score.toFixed(3)}.`, isQuestionCut && encoder.unread("question")].filter(Boolean).join(" ");
    return { headline: context.slice(span.start, span.end), text: context, spans: [span], note };
  },

  async "fill-mask"(encoder, { text }) {
    const { logits, ids } = await encoder.readText(text);
    const { mask_token_id: mask, mask_token } = encoder.prepare;
    if (ids.filter((id) => id === mask).length !== 1) {
      throw new Error(`The text must hold ${mask_token} exactly once, within the ${encoder.text.max_length} tokens that the model reads.`);
    }
    return top(softmax(logits[0][ids.indexOf(mask)].data), (id) => encoder.prepare.decode([id]).trim());
  },

  async "text-ranking"(encoder, { query, documents, prompt }) {
    const { activation, temperature } = encoder.decisions, bars = [];
    let note;
    for (const label of documents) {
      const { logits: { data }, cut } = await encoder.readText(query, label, prompt);
      const logit = (data.at(-1) - (data.length > 1 ? data[0] : 0)) / temperature;
      const [score] = ACTIVATIONS[activation]([logit]);
      bars.push({ label, logit, share: sigmoid(logit), figure: score.toFixed(activation === "identity" ? 2 : 4), cut: cut[1] });
      note ||= cut[0] && encoder.unread("query");
    }
    return { bars: bars.sort((a, b) => b.logit - a.logit), note };
  },

  async "zero-shot-classification"(encoder, { text, labels }) {
    const [contradiction, entailment] = encoder.decisions.read_classes, rows = [];
    for (const label of labels) rows.push((await encoder.readRow(encoder.tokens.hypothesis(text, label))).logits.data);
    const alone = (row) => sigmoid(row[entailment] - row.at(contradiction));
    return top(rows.length > 1 ? softmax(rows.map((row) => row[entailment])) : rows.map(alone), (at) => labels[at], labels.length);
  },

  async "object-detection"(encoder, { images }) {
    const { logits, pred_boxes } = await encoder.readImage(images[0], wholeImageSize), places = pred_boxes.tolist()[0];
    const { activation, threshold, most_active } = encoder.decisions;
    const found = logits.tolist()[0].flatMap((row, at) => {
      const shares = activation === "sigmoid" ? row.map(sigmoid) : softmax(row).slice(0, -1); // the last is "no object"
      const sure = [...shares.keys()].filter((index) => shares[index] > threshold);
      return sure.map((index) => ({ label: labelName(encoder.model.config, index), share: shares[index], place: places[at] }));
    });
    const bars = found.sort((a, b) => b.share - a.share).slice(0, most_active ?? Infinity);
    return { boxed: images[0], bars, note: !bars.length && "Nothing was found." };
  },

  async "feature-extraction"(encoder, { query, documents, prompt, documentPrompt }) {
    const vectors = [], rows = [];
    for (const [at, label] of [query, ...documents].entries()) {
      const outputs = await encoder.readText(label, null, at ? documentPrompt : prompt);
      vectors.push((outputs.sentence_embedding ?? outputs.last_hidden_state.mean(1)).data);
      rows.push({ label, cut: outputs.cut[0] });
    }
    const { bars, note } = similarities(vectors, rows.slice(1));
    return { bars, note: rows[0].cut ? `${note} ${encoder.unread("first text")}` : note };
  },

  async "image-feature-extraction"(encoder, { images }) {
    if (images.length < 2) return { note: "Add another image to compare with this one." };
    const vectors = [];
    for (const image of images) {
      const outputs = await encoder.readImage(image);
      vectors.push((outputs.image_embeds ?? outputs.pooler_output ?? outputs.last_hidden_state[0][0]).data);
    }
    return similarities(vectors, images.slice(1).map((image) => ({ label: image.name, image })));
  },
};

// As in Python. Transformers.js would enlarge every image until it reaches the longest edge.
export function wholeImageSize({ size, side_multiple }, { width, height }) {
  if (!size.shortest_edge) return size;
  const short = Math.min(width, height), long = Math.max(width, height);
  const edge = Math.min(size.shortest_edge, ((size.longest_edge ?? Infinity) * short) / long);
  const sides = Math.round(edge) === short ? [short, long] : [Math.round(edge), Math.floor((edge * long) / short)];
  const [less, more] = sides.map((side) => Math.max(side - (side % side_multiple), side_multiple));
  return width < height ? { width: less, height: more } : { width: more, height: less };
}

function similarities([first, ...others], rows) {
  const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
  const cosines = others.map((other) => dot(first, other) / (Math.sqrt(dot(first, first) * dot(other, other)) || 1));
  const bars = rows.map((row, at) => ({ ...row, share: cosines[at], figure: cosines[at].toFixed(3) }));
  return { bars: bars.sort((a, b) => b.share - a.share), note: `Cosines between vectors of ${first.length} numbers.` };
}
