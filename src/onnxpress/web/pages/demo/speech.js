// The tasks that hear. The stock pipelines only load their models: those cut a recording elsewhere than
// `onnxpress run` does, take every language for English, and know no regression.
import { splitAtPauses } from "./chunks.js";
import { argmax, classes } from "./scores.js";

const WAVEFORM_SECONDS = 60, LEAST_SECONDS = 0.1; // that a model hears at once
const MOST_MINUTES = 30, MOST_MINUTES_IN_CHUNKS = 360;

export const SPEECH_TASKS = {
  async "audio-classification"({ pipe, answers }, { audio }) {
    const { sound, warning } = opening(pipe, audio);
    const { logits } = await pipe.model(await features(pipe, sound));
    return { ...classes(logits.data, pipe.model.config, answers.activation), warning };
  },

  async "automatic-speech-recognition"({ pipe, tokens, answers, show }, { audio, language }) {
    const { rate, seconds } = extent(pipe), segments = [];
    let { sound: heard, warning } = answers.reads_whole ? { sound: limited(audio, rate, MOST_MINUTES_IN_CHUNKS) } : opening(pipe, audio);
    for (const { sound, start, end } of splitAtPauses(heard, rate, seconds)) {
      const inputs = await features(pipe, sound);
      const { text, isCut } = await (pipe.model.config.is_encoder_decoder ? generated(pipe, inputs, language, tokens.settings) : spelled(pipe, inputs));
      if (isCut) warning = "A part of the recording is missing from the text: the model reached its length limit there.";
      segments.push({ text: text.trim(), start, end });
      show({ segments });
    }
    return segments.some(({ text }) => text) ? { segments, warning } : { note: "No speech was heard.", warning };
  },
};

function extent(pipe) {
  const { sampling_rate, n_fft, chunk_length } = pipe.processor.feature_extractor.config;
  return { rate: sampling_rate, seconds: n_fft && chunk_length ? chunk_length : WAVEFORM_SECONDS };
}

function limited(audio, rate, minutes) {
  if (audio.length > minutes * 60 * rate) throw new Error(`The recording is longer than ${minutes} minutes. Split it.`);
  return audio;
}

// As much as the model hears at once.
function opening(pipe, audio) {
  const { rate, seconds } = extent(pipe), sound = limited(audio, rate, MOST_MINUTES).subarray(0, seconds * rate);
  return { sound, warning: sound.length < audio.length && `Only the first ${seconds} seconds were heard. The rest was not.` };
}

function features(pipe, sound) {
  const padded = new Float32Array(Math.max(sound.length, Math.round(LEAST_SECONDS * extent(pipe).rate)));
  padded.set(sound);
  return pipe.processor(padded);
}

// A model that gives a token or a blank for each frame (CTC). Its tokenizer merges repeats and drops blanks.
async function spelled(pipe, inputs) {
  const ids = Array.from((await pipe.model(inputs)).logits[0], ({ data }) => argmax(data));
  return { text: pipe.tokenizer.decode(ids, { clean_up_tokenization_spaces: false }).replace(/\s+/g, " ") };
}

async function generated(pipe, inputs, language, { max_length }) {
  const config = pipe.model.generation_config, first = openingTokens(config, language || config.language);

  // Transformers.js would suppress tokens in the opening too, and cannot choose a language there.
  function restrict([seen], logits) {
    const step = seen.length - 1, { data } = logits, allowed = first[step];
    if (allowed) {
      const best = allowed[argmax(allowed.map((id) => data[id]))];
      data.fill(-Infinity)[best] = 0;
    } else {
      for (const id of [...list(config.suppress_tokens), ...list(step === first.length ? config.begin_suppress_tokens : null)]) data[id] = -Infinity;
    }
    return logits;
  }

  const sequences = await pipe.model.generate({
    ...inputs,
    ...{ do_sample: false, num_beams: 1, return_timestamps: false },
    ...{ suppress_tokens: null, begin_suppress_tokens: null, forced_bos_token_id: null, logits_processor: [restrict] },
    decoder_input_ids: [config.decoder_start_token_id ?? config.bos_token_id],
    max_new_tokens: Math.min(first.length + (config.max_new_tokens ?? Infinity), max_length - 1),
  });
  const all = sequences.tolist()[0].slice(1).map(Number), ids = all.filter((id) => !list(config.eos_token_id).includes(id));
  const text = ids.length ? pipe.tokenizer.decode(ids, { skip_special_tokens: true, clean_up_tokenization_spaces: false }) : "";
  return { text, isCut: ids.length === all.length };
}

// For each of the first steps, the only tokens allowed. Whisper first names the language that it hears, and is then
// told its task and to give no timestamps.
function openingTokens(config, language) {
  const languages = config.lang_to_id ?? {}, { task } = config, [last] = list(config.no_timestamps_token_id);
  let forced = list(config.forced_decoder_ids).map(([, token]) => token);
  if (Object.keys(languages).length && (config.is_multilingual ?? true) && (language || task || !forced.length)) {
    forced = [languages[language] ?? languages[`<|${language}|>`], config.task_to_id?.[task || "transcribe"]];
  }
  const steps = forced.map((token, at) => list(token ?? (at ? null : Object.values(languages))));
  return [list(config.forced_bos_token_id), ...steps, list(forced.at(-1) === last ? null : last)].filter(({ length }) => length);
}

const list = (stated) => [stated ?? []].flat();
