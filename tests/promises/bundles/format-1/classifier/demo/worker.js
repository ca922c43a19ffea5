// Loads and runs the model, away from the page's thread so that typing stays smooth.
import { ENCODER_TASKS, Encoder } from "./encoders.js";
import { PIPELINE_TASKS } from "./pipelines.js";
import { avoidNarrowSubgroups } from "./subgroups.js";

// A bundle that is built again keeps its file names, so the server is always asked whether a copy is still good.
const fetchFresh = (address, options) => fetch(address, { cache: "no-cache", ...options });
let answer;

onmessage = async ({ data }) => {
  const began = performance.now();
  const send = (type, more) => postMessage({ type, milliseconds: performance.now() - began, ...more });
  try {
    if (data.type === "run") {
      send("answer", { answer: await answer(data.inputs, (sofar) => send("partial", { answer: sofar })) });
    } else {
      answer = await load(data, (loaded) => send("progress", { loaded }));
      send("ready");
    }
  } catch (error) {
    send(data.type === "run" ? "failed" : "unloadable", { message: error.message ?? String(error) });
  }
};

async function load({ model, file, device }, onProgress) {
  avoidNarrowSubgroups();
  const library = await importRuntime();
  const folder = new URL("..", import.meta.url).pathname; // a path: Transformers.js takes a full URL for a remote model
  const loaded = {};
  const options = {
    device,
    dtype: file.dtype ?? "fp32",
    model_file_name: file.dtype ? null : file.path.match(/([^/]+)\.onnx$/)[1],
    progress_callback(event) {
      if (event.status !== "progress" || !event.file.includes(".onnx")) return;
      loaded[event.file] = event.loaded;
      onProgress(Object.values(loaded).reduce((sum, bytes) => sum + bytes));
    },
  };
  if (ENCODER_TASKS[model.task]) {
    const encoder = await Encoder.load(library, folder, options, model.text);
    return (inputs) => encoder.answer(ENCODER_TASKS[model.task], inputs);
  }
  const pipe = await library.pipeline(model.task, folder, options);
  return (inputs, show) => PIPELINE_TASKS[model.task]({ library, pipe, show }, inputs);
}

async function importRuntime() {
  const runtime = await (await fetchFresh(new URL("runtime.json", import.meta.url))).json();
  const address = (role) => new URL(runtime[role], import.meta.url).href;
  const library = await import(address("transformers"));
  Object.assign(library.env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false, fetch: fetchFresh });
  library.env.backends.onnx.wasm.wasmPaths = { mjs: address("mjs"), wasm: address("wasm") };
  return library;
}
