// The page's half of BrowserSession: one model in plain onnxruntime-web.
import runtime from "./runtime.js";
import { avoidNarrowSubgroups } from "./subgroups.js";

const ort = await import(runtime.ort);
const ARRAYS = {
  float16: globalThis.Float16Array ?? Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
let session;

export async function load(folder, name, chunks, device, threads) {
  ort.env.wasm.wasmPaths = { mjs: runtime.mjs, wasm: runtime.wasm };
  ort.env.webgpu.powerPreference = "high-performance";
  avoidNarrowSubgroups();
  if (threads) ort.env.wasm.numThreads = threads;
  const address = (file) => `/models/${folder}/${encodeURIComponent(file)}`;
  const began = performance.now();
  session = await ort.InferenceSession.create(address(name), {
    executionProviders: [device],
    externalData: chunks.map((path) => ({ path, data: address(path) })),
    logSeverityLevel: 3,
  });
  return {
    milliseconds: performance.now() - began,
    inputs: Object.fromEntries(session.inputMetadata.map((input) => [input.name, input.type])),
    outputs: session.outputNames,
  };
}

export async function run(feed) {
  const { outputs, milliseconds } = await timed(await each(feed, toTensor));
  return { outputs: await each(outputs, toPlain), milliseconds };
}

export async function time(feed, repeats) {
  const inputs = await each(feed, toTensor), times = [];
  while (times.length < repeats) times.push((await timed(inputs)).milliseconds);
  return times;
}

async function timed(inputs) {
  const began = performance.now();
  const outputs = await session.run(inputs);
  return { outputs, milliseconds: performance.now() - began };
}

async function each(named, convert) {
  const pairs = Object.entries(named).map(async ([name, value]) => [name, await convert(value)]);
  return Object.fromEntries(await Promise.all(pairs));
}

async function toTensor({ type, dims, data }) {
  if (type === "string") return new ort.Tensor(type, data, dims);
  const text = atob(data), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new ort.Tensor(type, new ARRAYS[type](bytes.buffer), dims);
}

async function toPlain({ type, dims, data }) {
  if (type === "string") return { type, dims, data };
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(new Blob([data]));
  });
  return { type, dims, data: reader.result.split(",")[1] ?? "" };
}
