// The page: it reads the form, has a worker run the model, and shows what comes back.
import { Downloads } from "./downloads.js";
import { element } from "./elements.js";
import { FORMS } from "./fields.js";
import { view } from "./views.js";

const UNASKED_BYTES = 300e6; // a larger download waits for a click
const TYPING_MS = 250;
const byId = (id) => document.getElementById(id);
let model, fields, engines, worker, downloads, typing;
let loaded; // bytes so far, by file
let state = "idle"; // or loading, ready, running
let wanted = false; // a run was asked for and has not started
let isStale = false; // the input has changed since the run under way read it

byId("retry").addEventListener("click", () => (engines?.length ? load() : location.reload()));
start().catch((error) => fail(`This page could not start. ${error.message}`));

async function start() {
  setStatus("Starting…");
  model = await (await new Downloads(fail).fetch(new URL("model.json", import.meta.url))).json();
  document.title = byId("name").textContent = model.name;
  byId("task").textContent = model.task.replaceAll("-", " ");
  if (!FORMS[model.task]) {
    const paths = model.files.map((file) => file.path).join(" or ");
    return setStatus(`This page has nothing to try for this task. Load ${paths} with onnxruntime-web.`);
  }
  engines = await findEngines();
  if (!engines.length) return setStatus("This model needs a WebGPU that this browser does not have.", true);
  fields = FORMS[model.task](model);
  byId("fields").append(...Object.values(fields).map((field) => field.element));
  byId("engine").append(...engines.map((engine) => element("option", {}, engine.title)));
  byId("engine").hidden = byId("work").hidden = false;
  byId("engine").addEventListener("change", choose);
  byId("form").addEventListener("submit", (event) => {
    event.preventDefault();
    wanted = true;
    state === "idle" ? load() : run();
  });
  byId("form").addEventListener("input", () => {
    clearTimeout(typing);
    if (state === "running" && !isStale) worker.postMessage({ type: "drop" });
    isStale = true;
    if (followsTyping()) typing = setTimeout(() => ((wanted = true), run()), TYPING_MS);
  });
  choose();
}

// The ways in which this browser can run the bundle's files, the best first.
async function findEngines() {
  const adapter = await navigator.gpu?.requestAdapter().catch(() => null);
  const found = [];
  for (const file of model.files) {
    const add = (device, name, rank) =>
      found.push({ file, device, rank, title: `${file.precision} on ${name}, ${megabytes(file.size)}` });
    if (file.fits_wasm) add("wasm", "wasm", file.for_webgpu ? 2 : 0);
    if (adapter && (file.for_webgpu || file.precision === "fp32") && (!file.half || adapter.features.has("shader-f16"))) {
      add("webgpu", "WebGPU", adapter.info?.isFallbackAdapter ? 3 : 1);
    }
  }
  return found.sort((a, b) => a.rank - b.rank);
}

function choose() {
  stop();
  wanted = followsTyping();
  if (engine().file.size <= UNASKED_BYTES) load();
  else setStatus(`Press Run to download the model (${megabytes(engine().file.size)}).`);
}

function load() {
  state = "loading";
  setStatus("Starting…");
  byId("progress").hidden = false;
  byId("progress").removeAttribute("value");
  const script = new URL("worker.js", import.meta.url);
  [loaded, downloads, worker] = [{}, new Downloads(fail), new Worker(script, { type: "module" })];
  const started = new Promise((resolve, reject) => {
    worker.addEventListener("message", resolve);
    worker.addEventListener("error", () => reject(new Error("it, or a script that it imports, did not load")));
  });
  downloads.watch(script, started).then(() => (worker.onerror = (event) => fail(`The model stopped: ${event.message}`)), () => {});
  worker.onmessage = ({ data }) => HANDLERS[data.type]?.(data);
  worker.postMessage({ type: "load", model, file: engine().file, device: engine().device });
}

function stop() {
  if (worker) worker.onmessage = null; // what it has sent already would still arrive
  worker?.terminate();
  downloads?.close();
  state = "idle";
  byId("progress").hidden = true;
}

function fail(message) {
  stop();
  setStatus(message, true);
  byId("retry").hidden = false;
}

async function run() {
  if (state !== "ready" || !wanted) return;
  [state, wanted, isStale] = ["running", false, false];
  try {
    const inputs = {};
    for (const [name, field] of Object.entries(fields)) inputs[name] = await field.read();
    if (isStale) return finish([], "");
    if (Object.values(inputs).includes(null)) return finish(view({ note: "Waiting for your input." }), "");
    byId("timing").textContent = "Running…";
    worker.postMessage({ type: "run", inputs });
  } catch (error) {
    HANDLERS.failed(error);
  }
}

const HANDLERS = {
  progress({ name, bytes }) {
    if (name.endsWith(".wasm")) return setStatus(`Downloading the runtime: ${megabytes(bytes)}`);
    if (!name.includes(".onnx")) return;
    loaded[name] = bytes;
    const { size } = engine().file, sofar = Object.values(loaded).reduce((sum, more) => sum + more);
    byId("progress").value = sofar / size;
    setStatus(sofar < size ? `Downloading: ${megabytes(sofar)} of ${megabytes(size)}` : "Preparing the model…");
  },
  ready({ milliseconds }) {
    const threads = crossOriginIsolated || engine().device !== "wasm" ? "" : " This server's headers allow one thread.";
    setStatus(`Ready: loaded in ${duration(milliseconds)}.${threads}`);
    byId("progress").hidden = true;
    state = "ready";
    run();
  },
  unloadable: ({ message }) => fail(message),
  partial: ({ answer }) => isStale || byId("result").replaceChildren(...view(answer)),
  answer: ({ answer, milliseconds }) => finish(view(answer), duration(milliseconds)),
  failed: ({ message }) => finish([element("p", { className: "error" }, message)], ""),
};

function finish(elements, timing) {
  byId("result").replaceChildren(...(isStale ? [] : elements));
  byId("timing").textContent = isStale ? "" : timing;
  state = "ready";
  run();
}

function setStatus(text, failed = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("error", failed);
  byId("retry").hidden = true;
}

const engine = () => engines[byId("engine").selectedIndex];
const followsTyping = () => !model.task.endsWith("generation");
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(bytes < 1e8 ? 1 : 0)} MB`;
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`);
