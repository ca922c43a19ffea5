// Loads and runs the model, away from the page's thread so that typing stays smooth.
import { Downloads } from "./downloads.js";
import { ENCODER_TASKS, Encoder } from "./encoders.js";
import { PIPELINE_TASKS } from "./pipelines.js";
import { SPEECH_TASKS } from "./speech.js";
import { avoidNarrowSubgroups } from "./subgroups.js";
import { TextTokenizer } from "./tokens.js";

const LISTEN_MS = 100;
let answer, isDropped = false;

onmessage = async ({ data }) => {
  const began = performance.now();
  const send = (type, more) => postMessage({ type, milliseconds: performance.now() - began, ...more });
  try {
    if (data.type === "drop") {
      isDropped = true;
    } else if (data.type === "run") {
      isDropped = false;
      send("answer", { answer: await answer(data.inputs, (sofar) => send("partial", { answer: sofar })) });
    } else {
      send("started");
      const onBytes = (name, bytes) => send("progress", { name, bytes });
      answer = await load(data, new Downloads((message) => send("unloadable", { message }), onBytes, data.model.checksums));
      send("ready");
    }
  } catch (error) {
    const message = error.message ?? String(error);
    if (data.type === "run") send("failed", { message });
    else send("unloadable", { message: `The model did not load: ${message}` });
  }
};

async function load({ model, file, device }, downloads) {
  avoidNarrowSubgroups();
  const library = await importRuntime(downloads);
  const folder = new URL("..", import.meta.url).pathname; // a path: Transformers.js takes a full URL for a remote model
  // No progress_callback: given one, Transformers.js downloads each file a second time to learn its size.
  const options = {
    device,
    dtype: file.dtype ?? "fp32",
    model_file_name: file.dtype ? null : file.path.match(/([^/]+)\.onnx$/)[1],
  };
  if (ENCODER_TASKS[model.task]) {
    const encoder = await Encoder.load(library, folder, options, model);
    stopWhenDropped(encoder.model);
    return (inputs, show) => encoder.answer(ENCODER_TASKS[model.task], inputs, show);
  }
  const pipe = await library.pipeline(model.task, folder, options);
  stopWhenDropped(pipe.model);
  const tokens = model.text && new TextTokenizer(pipe.tokenizer, model.text);
  const task = PIPELINE_TASKS[model.task] ?? SPEECH_TASKS[model.task];
  return (inputs, show) => task({ library, pipe, tokens, decisions: model.decisions, show }, inputs);
}

// A long run calls the model many times, and would not hear the page's next message until its end.
function stopWhenDropped(model) {
  const forward = model.forward.bind(model);
  let listened = performance.now();
  model.forward = async (inputs) => {
    if (performance.now() - listened > LISTEN_MS) {
      await new Promise((resolve) => setTimeout(resolve));
      listened = performance.now();
    }
    if (isDropped) throw new Error("The input has changed.");
    return forward(inputs);
  };
}

async function importRuntime(downloads) {
  const runtime = await (await downloads.fetch(new URL("runtime.json", import.meta.url))).json();
  const address = (role) => new URL(runtime[role], import.meta.url).href;
  const library = await downloads.watch(address("transformers"), import(address("transformers")));
  Object.assign(library.env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
  // With useWasmCache, the runtime's own two files come through `fetch` too.
  Object.assign(library.env, { useWasmCache: true, fetch: downloads.fetch });
  library.env.backends.onnx.wasm.wasmPaths = { mjs: address("mjs"), wasm: address("wasm") };
  return library;
}
