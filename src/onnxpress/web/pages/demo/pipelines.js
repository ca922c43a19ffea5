// The tasks whose models Transformers.js's own pipelines load. The tokens are ours: see tokens.js.
import { ACTIVATIONS } from "./scores.js";

const NEW_TOKENS = 128;

export const PIPELINE_TASKS = {
  "text-generation"(context, { text }) {
    const row = context.tokens.prompt(text), { max_length, chat_template } = context.tokens.settings;
    return generate(context, fed(context, row), max_length - row.ids.length + 1, chat_template ? "" : text); // the last is not fed back
  },
  async "text2text-generation"(context, { text }) {
    const row = context.tokens.tokenize(text), { max_length } = context.tokens.settings;
    return { ...(await generate(context, fed(context, row), max_length - 1, "")), cutTo: row.cut[0] && context.tokens.settings };
  },
  async "image-to-text"(context, { images }) {
    const { pixel_values } = await context.pipe.processor([await context.library.RawImage.fromBlob(images[0])]);
    return generate(context, { inputs: pixel_values }, context.tokens.settings.max_length - 1, "");
  },
  async "zero-shot-image-classification"({ library, pipe, tokens, decisions }, { images, labels }) {
    const rows = labels.map((label) => tokens.label(label));
    const { input_ids, attention_mask } = tokens.feed(rows, library.Tensor);
    const { pixel_values } = await pipe.processor([await library.RawImage.fromBlob(images[0])]);
    const { data } = (await pipe.model({ input_ids, attention_mask, pixel_values })).logits_per_image;
    const shares = ACTIVATIONS[decisions.activation](data);
    const bars = labels.map((label, at) => ({ label, share: shares[at], cut: rows[at].cut[0] }));
    return { bars: bars.sort((a, b) => b.share - a.share), cutTo: bars.some((bar) => bar.cut) && tokens.settings };
  },
};

function fed({ library, tokens }, row) {
  const { input_ids, attention_mask } = tokens.feed([row], library.Tensor);
  return { input_ids, attention_mask };
}

async function generate({ library, pipe, show }, inputs, room, text) {
  const times = [];
  const streamer = new library.TextStreamer(pipe.tokenizer, {
    skip_prompt: true,
    skip_special_tokens: true,
    callback_function: (piece) => show({ text: (text += piece) }),
    token_callback_function: () => times.push(performance.now()),
  });
  const greedy = { do_sample: false, num_beams: 1 }; // as in `onnxpress run --temperature 0 --num-beams 1`
  const sequences = await pipe.model.generate({ ...inputs, ...greedy, max_new_tokens: Math.min(NEW_TOKENS, room), streamer });
  const { eos_token_id, forced_eos_token_id, num_beams } = pipe.model.generation_config;
  const hasEnded = [eos_token_id].flat().includes(Number(sequences.data.at(-1))) && (times.length < Math.min(NEW_TOKENS, room) || forced_eos_token_id == null);
  const remarks = [!hasEnded && `The text was cut after ${times.length} tokens.`, num_beams > 1 && "This page does not search beams, so `onnxpress run` may give another text."];
  const rate = (1000 * (times.length - 1)) / (times.at(-1) - times[0]);
  return { text, warning: remarks.filter(Boolean).join(" "), note: times.length > 1 && `${times.length} tokens, ${rate.toFixed(1)} a second.` };
}
