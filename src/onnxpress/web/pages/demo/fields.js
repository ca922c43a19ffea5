// What each task asks of the visitor. A field has an `element`, and `read()` gives null while it is empty.
import { addressOf, element, picture } from "./elements.js";

const STORY = "Ada Lovelace was born in London in 1815. She worked with Charles Babbage on the Analytical Engine, and " +
  "wrote to the Royal Society about it.";

export const FORMS = {
  "text-classification": (model) => ({
    text: text("Text", "A warm, funny and surprising film."),
    ...promptChoice("prompt", "Prompt", model.text),
  }),
  "token-classification": () => ({ text: text("Text", STORY) }),
  "question-answering": () => ({
    question: text("Question", "Who did she work with?", 2),
    context: text("Context", STORY),
  }),
  "fill-mask": ({ text: { mask_token } }) => ({
    text: text(`Text, with ${mask_token} for one word`, `Paris is the ${mask_token} of France.`),
  }),
  "text-ranking": (model) => ({
    query: text("Query", "How is honey made?", 2),
    documents: lines("Documents, one a line", [
      "Paris is the capital of France.", "Bees turn the nectar of flowers into honey.", "Honey is sweeter than sugar.",
    ]),
    ...promptChoice("prompt", "Prompt", model.text),
  }),
  "zero-shot-classification": () => ({
    text: text("Text", "The match went to penalties after a late equaliser."),
    labels: lines("Labels, one a line", ["sport", "politics", "cooking"]),
  }),
  "feature-extraction": (model) => ({
    query: text("Text", "A man is playing a guitar.", 2),
    ...promptChoice("prompt", "Prompt for this text", model.text),
    documents: lines("Texts to compare it with, one a line", [
      "Interest rates rose again.", "Someone plays an instrument.", "A woman is singing on a stage.",
    ]),
    ...promptChoice("documentPrompt", "Prompt for these texts", model.text),
  }),
  "image-classification": () => ({ images: files("Image", "image", "Drop an image here, or click to choose one") }),
  "image-feature-extraction": () => ({
    images: files("Images to compare with the first", "image", "Drop two or more images here, or click", true),
  }),
  "zero-shot-image-classification": () => ({
    images: files("Image", "image", "Drop an image here, or click to choose one"),
    labels: lines("Labels, one a line", ["a cat", "a rocket", "a cup of coffee"]),
  }),
  "object-detection": () => ({ images: files("Image", "image", "Drop an image here, or click to choose one") }),
  "image-to-text": () => ({ images: files("Image", "image", "Drop an image here, or click to choose one") }),
  "text-generation": () => ({ text: text("Prompt", "Write two sentences about the sea.") }),
  "text2text-generation": () => ({ text: text("Text", "translate English to German: The house is small.") }),
  "audio-classification": ({ decisions }) => ({ audio: sound(decisions.rate) }),
  "automatic-speech-recognition": ({ decisions: { rate, languages = [], opening } }) => ({
    audio: sound(rate),
    ...(languages.length > 0 && { opening: choice("Language", opening, languages.map((item) => [item.name, item.opening])) }),
  }),
};

// A field called `name` that gives the text of a named prompt, unless all of the model's are empty.
function promptChoice(name, title, { prompts, prefix }) {
  return Object.values(prompts).some(Boolean) ? { [name]: choice(title, prefix, Object.entries(prompts)) } : {};
}

// `others` are pairs of a name and a value.
function choice(title, usual, others) {
  const options = [["The model's default", usual], ...others];
  const select = element("select", {}, ...options.map(([name]) => element("option", {}, name)));
  return { element: labelled(title, select), read: () => options[select.selectedIndex][1] };
}

function text(title, example, rows = 6) {
  const box = element("textarea", { rows, value: example, dir: "auto" });
  return { element: labelled(title, box), read: () => (box.value.trim() ? box.value : null) };
}

function lines(title, examples) {
  const field = text(title, examples.join("\n"));
  return { ...field, read: () => field.read()?.split("\n").filter((line) => line.trim()) ?? null };
}

function files(title, kind, hint, multiple = false) {
  const input = element("input", { type: "file", accept: `${kind}/*`, multiple });
  const zone = element("div", { className: "drop" }, hint);
  const preview = kind === "image" ? picture : (file) => element("audio", { controls: true, src: addressOf(file) });
  let chosen = [];

  function take(given) {
    if (!given.length) return;
    // Images that come one at a time add up; several at once start afresh.
    chosen = !multiple ? [given[0]] : given.length > 1 ? [...given] : [...chosen, given[0]];
    zone.replaceChildren(...chosen.map(preview));
    zone.dispatchEvent(new Event("input", { bubbles: true }));
  }

  input.addEventListener("input", (event) => event.stopPropagation());
  input.addEventListener("change", () => take(input.files));
  // On the whole window: a drop that missed the zone would make the browser leave the page.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      event.preventDefault();
      zone.classList.toggle("over", type === "dragover");
      if (type === "drop") take(event.dataTransfer.files);
    });
  }
  addEventListener("paste", (event) => take(event.clipboardData.files));
  return { element: labelled(title, input, zone), read: () => (chosen.length ? chosen : null) };
}

function sound(rate) {
  const field = files("Recording", "audio", "Drop a sound file here, or click to choose one");

  // Workers cannot decode sound, so it is done here.
  async function read() {
    const [file] = field.read() ?? [];
    if (!file) return null;
    const decoded = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await file.arrayBuffer()).catch(() => {
      throw new Error(`${file.name} is not a recording that this browser can decode. Save it as WAV or MP3.`);
    });
    const channels = Array.from({ length: decoded.numberOfChannels }, (_, index) => decoded.getChannelData(index));
    return channels[0].map((_, at) => channels.reduce((sum, channel) => sum + channel[at], 0) / channels.length);
  }

  return { ...field, read };
}

const labelled = (title, ...controls) => element("label", {}, element("span", {}, title), ...controls);
