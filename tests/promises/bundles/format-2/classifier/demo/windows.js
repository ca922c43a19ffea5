// Reads a text that is longer than the model in overlapping windows, for tasks with an answer at each token.
const MOST_CHARACTERS = 1_000_000;

export function refuseTooLong(...texts) {
  const length = texts.reduce((sum, text) => sum + text.replace(/[\u{10000}-\u{10FFFF}]/gu, "?").length, 0);
  if (length <= MOST_CHARACTERS) return;
  const [given, most] = [length, MOST_CHARACTERS].map((count) => count.toLocaleString("en"));
  throw new Error(`The input has ${given} characters, and this model reads at most ${most}. Split it.`);
}

// For each token of the text, its value in the window in which it is farthest from an edge; among equals, the first.
// `read(row, number)` gives a value for each token of a row. The text is the rows' sequence number `sequence`.
export async function joinWindows({ rows, step }, sequence, read) {
  const values = [], margins = [];
  for (const [number, row] of rows.entries()) {
    const own = (await read(row, number)).filter((_, at) => row.sequences[at] === sequence);
    own.forEach((value, within) => {
      const at = number * step + within, margin = Math.min(within, own.length - 1 - within);
      if (margin > (margins[at] ?? -1)) [values[at], margins[at]] = [value, margin];
    });
  }
  return values;
}
