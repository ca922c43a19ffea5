// From an answer, as the worker sends it, to elements.
import { element, picture } from "./elements.js";

const HUES = [215, 140, 30, 290, 350, 180, 60];
const SHOWN = 160; // characters of a label, and on each side of a marked span

// `cutTo` is the model's text settings, if some text was cut to their limit.
export function view({ headline, boxed, bars, text, spans, segments, note, cutTo, warning }) {
  return [
    headline && element("p", { className: "answer" }, headline),
    boxed && element("div", { className: "boxes" }, picture(boxed), ...bars.map(box)),
    bars && element("ol", { className: "bars" }, ...bars.map(bar)),
    text && element("p", { className: "passage", dir: "auto" }, ...(spans ? marked(text, spans) : [text])),
    segments && element("ol", { className: "segments" }, ...segments.map(segment)),
    ...[cutTo && unread(cutTo), warning].map((words) => words && element("p", { className: "warning" }, words)),
    note && element("p", { className: "quiet" }, note),
  ].filter(Boolean);
}

function unread({ max_length, truncate_left }) {
  const [kept, lost] = truncate_left ? ["last", "start"] : ["first", "end"];
  return `Only the ${kept} ${max_length} tokens of a long input were read. Its ${lost} was not read.`;
}

function segment({ text, start, end }) {
  return element("li", {}, element("time", { className: "quiet" }, `${clock(start)} – ${clock(end)}`), element("span", { dir: "auto" }, text));
}

function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

// `place` is the centre and the size, as shares of the image's.
function box({ label, place: [x, y, width, height] }) {
  const frame = element("div", {}, element("small", { dir: "auto" }, opening(label)));
  Object.assign(frame.style, { left: percent(x - width / 2), top: percent(y - height / 2), width: percent(width), height: percent(height) });
  return frame;
}

function bar({ label, image, cut, share, figure = percent(share) }) {
  const shown = label.length > SHOWN ? `${opening(label)}…` : label;
  const fill = element("div");
  fill.style.width = percent(Math.min(Math.max(share, 0), 1));
  return element(
    "li",
    {},
    element("span", { className: "label" }, image && picture(image), element("span", { dir: "auto" }, shown), cut && cutMark("cut")),
    element("span", { className: "score" }, figure),
    element("div", { className: "track" }, fill),
  );
}

function* marked(text, spans) {
  const labels = [...new Set(spans.map((span) => span.label))];
  let done = 0;
  for (const { start, end, label, score } of spans) {
    const mark = element("mark", { title: percent(score) }, text.slice(start, end), label && element("small", {}, label));
    mark.style.setProperty("--hue", HUES[labels.indexOf(label) % HUES.length]);
    yield* [shortened(text.slice(done, start)), mark];
    done = end;
  }
  yield shortened(text.slice(done));
}

// Neither splits a character that takes two code units.
const opening = (text) => text.slice(0, SHOWN).replace(/\p{Surrogate}$/u, "").trimEnd();
const ending = (text) => text.slice(-SHOWN).replace(/^\p{Surrogate}/u, "").trimStart();
const shortened = (text) => (text.length > 3 * SHOWN ? `${opening(text)} […] ${ending(text)}` : text);
const cutMark = (words) => element("small", { className: "cut", title: "The model did not read all of this." }, words);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
