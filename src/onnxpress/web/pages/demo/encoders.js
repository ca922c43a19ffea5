// The tasks that take one pass through one graph. They read its outputs as `onnxpress run` does, which the stock
// pipelines do not: those ignore the bundle's own pooling, give no places in the text, and know only listed models.
import { bestAnswer, entities, locate } from "./spans.js";
import { TextTokenizer } from "./tokens.js";

const SHOWN = 5;

export class Encoder {
  static async load(library, folder, options, text) {
    const [model, prepare] = await Promise.all([
      library.PreTrainedModel.from_pretrained(folder, options),
      (text ? library.AutoTokenizer : library.AutoImageProcessor).from_pretrained(folder),
    ]);
    return Object.assign(new Encoder(), { library, model, prepare, text, tokens: text && new TextTokenizer(prepare, text) });
  }

  async answer(task, inputs) {
    this.cut = false;
    const answer = await task(this, inputs);
    return { ...answer, cutTo: this.cut && this.text.max_length };
  }

  // The graph's outputs, and the row of tokens that it read.
  async readText(text, pair) {
    const row = this.tokens.tokenize(text, pair);
    this.cut ||= row.cut.includes(true);
    return { ...(await this.model(this.tokens.feed([row], this.library.Tensor))), ...row };
  }

  async readImage(file) {
    const image = await this.library.RawImage.fromBlob(file).catch(() => {
      throw new Error(`${file.name} is not an image that this browser can read.`);
    });
    return this.model(await this.prepare(image.rgb()));
  }

  piece(id) {
    return this.prepare.decode([id], { skip_special_tokens: true }).trim();
  }

  label(index) {
    return this.model.config.id2label?.[index] ?? `LABEL_${index}`;
  }

  classes({ logits: { data } }) {
    const independent = data.length === 1 || this.model.config.problem_type === "multi_label_classification";
    return top(independent ? data.map(sigmoid) : softmax(data), (index) => this.label(index));
  }
}

export const ENCODER_TASKS = {
  "text-classification": async (encoder, { text }) => encoder.classes(await encoder.readText(text)),
  "image-classification": async (encoder, { images }) => encoder.classes(await encoder.readImage(images[0])),

  async "token-classification"(encoder, { text }) {
    const { logits, ids, cut } = await encoder.readText(text);
    const tags = logits.tolist()[0].map((row) => top(softmax(row), (index) => encoder.label(index)).bars[0]);
    const places = locate(text, ids.map((id) => encoder.piece(id))), spans = entities(text, places, tags);
    return { text, spans, readTo: cut[0] ? lastEnd(places) : null, note: !spans.length && "Nothing was found." };
  },

  async "question-answering"(encoder, { question, context }) {
    const { start_logits, end_logits, ids, sequences, cut } = await encoder.readText(question, context);
    const places = locate(context, ids.map((id, at) => (sequences[at] === 1 ? encoder.piece(id) : "")));
    const among = ({ data }) => softmax(data.map((logit, at) => (places[at] ? logit : -Infinity)));
    const span = bestAnswer(places, among(start_logits), among(end_logits));
    if (!span) return { note: "No answer was found." };
    const readTo = cut[1] ? lastEnd(places) : null, note = cut[0] && "The end of the question was not read.";
    return { headline: context.slice(span.start, span.end), text: context, spans: [span], readTo, note };
  },

  async "fill-mask"(encoder, { text }) {
    const { logits, ids } = await encoder.readText(text);
    const { mask_token_id: mask, mask_token } = encoder.prepare;
    if (ids.filter((id) => id === mask).length !== 1) {
      throw new Error(`The text must hold ${mask_token} exactly once, within its first ${encoder.text.max_length} tokens.`);
    }
    return top(softmax(logits[0][ids.indexOf(mask)].data), (id) => encoder.prepare.decode([id]).trim());
  },

  async "text-ranking"(encoder, { query, documents }) {
    const bars = [];
    let note;
    for (const label of documents) {
      const { logits: { data }, cut } = await encoder.readText(query, label);
      const score = data.at(-1) - (data.length > 1 ? data[0] : 0);
      const { score_temperature } = encoder.text, share = sigmoid(score / (score_temperature ?? 1));
      bars.push({ label, score, share, figure: score_temperature ? share.toFixed(3) : score.toFixed(2), cut: cut[1] });
      note ||= cut[0] && "The end of the query was not read.";
    }
    return { bars: bars.sort((a, b) => b.score - a.score), note };
  },

  async "feature-extraction"(encoder, { query, documents }) {
    const vectors = [], rows = [];
    for (const label of [query, ...documents]) {
      const outputs = await encoder.readText(label);
      vectors.push((outputs.sentence_embedding ?? outputs.last_hidden_state.mean(1)).data);
      rows.push({ label, cut: outputs.cut[0] });
    }
    const { bars, note } = similarities(vectors, rows.slice(1));
    return { bars, note: rows[0].cut ? `${note} The end of the first text was not read.` : note };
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

function similarities([first, ...others], rows) {
  const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
  const cosines = others.map((other) => dot(first, other) / (Math.sqrt(dot(first, first) * dot(other, other)) || 1));
  const bars = rows.map((row, at) => ({ ...row, share: cosines[at], figure: cosines[at].toFixed(3) }));
  return { bars: bars.sort((a, b) => b.share - a.share), note: `Cosines between vectors of ${first.length} numbers.` };
}

function top(shares, name) {
  const best = [...shares.keys()].sort((a, b) => shares[b] - shares[a]).slice(0, SHOWN);
  return { bars: best.map((index) => ({ label: name(index), share: shares[index] })) };
}

export function softmax(logits) {
  const most = logits.reduce((a, b) => Math.max(a, b));
  const powers = logits.map((logit) => Math.exp(logit - most));
  const total = powers.reduce((a, b) => a + b);
  return powers.map((power) => power / total);
}

export const sigmoid = (logit) => 1 / (1 + Math.exp(-logit));
const lastEnd = (places) => places.findLast(Boolean)?.end ?? 0;
