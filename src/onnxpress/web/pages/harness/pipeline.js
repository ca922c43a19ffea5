// The page's half of check_pipeline. Nothing is set here but where the files are.
import runtime from "./runtime.js";

const { env, pipeline } = await import(runtime.transformers);
Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, localModelPath: "/models/" });
Object.assign(env, { useBrowserCache: false, useWasmCache: false });
env.backends.onnx.wasm.wasmPaths = { mjs: runtime.mjs, wasm: runtime.wasm };

const CALLS = {
  "question-answering": (text, pair) => pipe(text, pair),
  "text-generation": (text) => pipe(text, { max_new_tokens: 4 }),
  "text2text-generation": (text) => pipe(text, { max_new_tokens: 4 }),
  "audio-classification": () => pipe(new Float32Array(16000)),
  "automatic-speech-recognition": () => pipe(new Float32Array(16000), { max_new_tokens: 4 }),
  "image-to-text": (text, pair, image) => pipe(image, { max_new_tokens: 4 }),
  "zero-shot-classification": (text) => pipe(text, ["sport", "politics"]),
  "zero-shot-image-classification": (text, pair, image) => pipe(image, ["a cat", "a rocket"]),
};
let pipe;

export async function load(task, name) {
  pipe = await pipeline(task, name);
}

export async function call(text, pair, image) {
  const answer = await (CALLS[pipe.task]?.(text, pair, image) ?? pipe(image ?? text));
  if (answer === undefined) throw new Error("it gave no answer, since the model lacks the output that it reads");
}

export const tokenize = (texts) => texts.map((text) => pipe.tokenizer.encode(text));
