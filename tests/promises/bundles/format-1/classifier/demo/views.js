// From an answer, as the worker sends it, to elements.
import { element, picture } from "./elements.js";

const HUES = [215, 140, 30, 290, 350, 180, 60];

export function view({ headline, bars, text, spans, note }) {
  return [
    headline && element("p", { className: "answer" }, headline),
    bars && element("ol", { className: "bars" }, ...bars.map(bar)),
    text && element("p", { className: "passage", dir: "auto" }, ...marked(text, spans ?? [])),
    note && element("p", { className: "quiet" }, note),
  ].filter(Boolean);
}

function bar({ label, image, share, figure = percent(share) }) {
  const fill = element("div");
  fill.style.width = percent(Math.min(Math.max(share, 0), 1));
  return element(
    "li",
    {},
    element("span", { className: "label" }, image && picture(image), label),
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
    yield* [text.slice(done, start), mark];
    done = end;
  }
  yield text.slice(done);
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
