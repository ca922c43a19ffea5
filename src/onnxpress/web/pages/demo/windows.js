// Reads a text that is longer than the model in overlapping windows, for tasks with an answer at each token.

export function refuseTooLong(texts, limit) {
  const length = texts.reduce((sum, text) => sum + text.replace(/[\u{10000}-\u{10FFFF}]/gu, "?").length, 0);
  if (length <= limit) return;
  const [given, most] = [length, limit].map((count) => count.toLocaleString("en"));
  throw new Error(`The input has ${given} characters, and this model reads at most ${most}. Split it.`);
}

// For each token of the text, its value in the window in which it is farthest from an edge; among equals, the first.
// Each window has the `values` of its tokens, and the number of its `first` token in the text.
export function joinValues(windows) {
  const joined = [], margins = [];
  for (const { first, values } of windows) {
    values.forEach((value, within) => {
      const at = first + within, margin = Math.min(within, values.length - 1 - within);
      if (margin > (margins[at] ?? -1)) [joined[at], margins[at]] = [value, margin];
    });
  }
  return joined;
}

// From a list of entities for each window. Of two windows' that overlap, the longer stays, or else the surer.
export function joinEntities(byWindow) {
  const kept = [], found = byWindow.flatMap((spans, window) => spans.map((span) => ({ ...span, window })));
  for (const span of found.sort((a, b) => a.start - b.start)) {
    const last = kept.at(-1);
    if (!last || last.window === span.window || span.start >= last.end) kept.push(span);
    else if ((span.end - span.start - (last.end - last.start) || span.score - last.score) > 0) kept[kept.length - 1] = span;
  }
  return kept;
}
