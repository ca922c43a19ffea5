// The tasks that Transformers.js's own pipelines run from end to end.
const NEW_TOKENS = 128, SPEECH_SECONDS = 30;

export const PIPELINE_TASKS = {
  "text-generation"(context, { text }) {
    const isChat = Boolean(context.pipe.tokenizer.chat_template);
    return generate(context, isChat ? [{ role: "user", content: text }] : text, isChat ? "" : text);
  },
  "text2text-generation": (context, { text }) => generate(context, text, ""),
  async "automatic-speech-recognition"({ pipe }, { audio }) {
    const { text } = await pipe(audio, { chunk_length_s: SPEECH_SECONDS });
    return text.trim() ? { text: text.trim() } : { note: "No speech was heard." };
  },
  async "zero-shot-image-classification"({ library, pipe }, { images, labels }) {
    const scored = await pipe(await library.RawImage.fromBlob(images[0]), labels);
    return { bars: scored.map(({ label, score }) => ({ label, share: score })) };
  },
};

async function generate({ library, pipe, show }, prompt, text) {
  const times = [];
  const streamer = new library.TextStreamer(pipe.tokenizer, {
    skip_prompt: true,
    skip_special_tokens: true,
    callback_function: (piece) => show({ text: (text += piece) }),
    token_callback_function: () => times.push(performance.now()),
  });
  await pipe(prompt, { max_new_tokens: NEW_TOKENS, streamer });
  const rate = (1000 * (times.length - 1)) / (times.at(-1) - times[0]);
  return { text, note: times.length > 1 && `${times.length} tokens, ${rate.toFixed(1)} a second.` };
}
