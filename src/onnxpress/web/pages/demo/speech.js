// The tasks that take a recording. The stock pipelines only load their models: those cut a recording elsewhere than
// `onnxpress run` does, take every language for English, and know no regression.
import { splitAtPauses } from "./chunks.js";
import { argmax, classes } from "./scores.js";

export const SPEECH_TASKS = {
  async "audio-classification"({ pipe, decisions }, { audio }) {
    const { rate, most_seconds, activation } = decisions, sound = audio.subarray(0, most_seconds * rate);
    const { logits } = await pipe.model(await features(pipe, sound, decisions));
    const warning = sound.length < audio.length && `Only the first ${most_seconds} seconds were read. The rest was not.`;
    return { ...classes(logits.data, pipe.model.config, activation), warning };
  },

  async "automatic-speech-recognition"({ pipe, decisions, show }, { audio, opening = decisions.opening }) {
    const { rate, most_seconds, most_minutes } = decisions, segments = [];
    if (audio.length > most_minutes * 60 * rate) throw new Error(`The recording is longer than ${most_minutes} minutes. Split it.`);
    let warning;
    for (const { sound, start, end } of splitAtPauses(audio, rate, most_seconds)) {
      const inputs = await features(pipe, sound, decisions);
      const { text, isCut } = await (opening ? generated(pipe, inputs, opening, decisions) : spelled(pipe, inputs));
      if (isCut) warning = "A part of the recording is missing from the text: the model reached its length limit there.";
      segments.push({ text: text.trim(), start, end });
      show({ segments });
    }
    return segments.some(({ text }) => text) ? { segments, warning } : { note: "No speech was found.", warning };
  },
};

function features(pipe, sound, { rate, least_seconds }) {
  const padded = new Float32Array(Math.max(sound.length, Math.round(least_seconds * rate)));
  padded.set(sound);
  return pipe.processor(padded);
}

// A model that gives a token or a blank for each frame (CTC). Its tokenizer merges repeats and drops blanks.
async function spelled(pipe, inputs) {
  const ids = Array.from((await pipe.model(inputs)).logits[0], ({ data }) => argmax(data));
  return { text: pipe.tokenizer.decode(ids, { clean_up_tokenization_spaces: false }).replace(/\s+/g, " ") };
}

// `opening` has, for each of the first steps, the only tokens that are allowed: Whisper's language and task.
async function generated(pipe, inputs, opening, { start, ends, suppressed, suppressed_first, most_steps }) {
  // Transformers.js would suppress tokens in the opening too, and cannot choose a language there.
  function restrict([seen], logits) {
    const step = seen.length - 1, { data } = logits, allowed = opening[step];
    if (allowed) {
      const best = allowed[argmax(allowed.map((id) => data[id]))];
      data.fill(-Infinity)[best] = 0;
    } else {
      for (const id of [...suppressed, ...(step === opening.length ? suppressed_first : [])]) data[id] = -Infinity;
    }
    return logits;
  }

  const sequences = await pipe.model.generate({
    ...inputs,
    ...{ do_sample: false, num_beams: 1, return_timestamps: false },
    ...{ suppress_tokens: null, begin_suppress_tokens: null, forced_bos_token_id: null, logits_processor: [restrict] },
    decoder_input_ids: [start],
    max_new_tokens: most_steps,
  });
  const all = sequences.tolist()[0].slice(1).map(Number), ids = all.filter((id) => !ends.includes(id));
  const text = ids.length ? pipe.tokenizer.decode(ids, { skip_special_tokens: true, clean_up_tokenization_spaces: false }) : "";
  return { text, isCut: ids.length === all.length };
}
