// From tokens to places in the visitor's text. Transformers.js gives no offsets, so they are found by searching.
const LONGEST_ANSWER = 30; // tokens
const LETTER = /[\p{L}\p{N}\p{M}]/u, OWN_WORD = /\p{Script=Han}/u;

// As little as any tokenizer keeps: no case, accents or compatibility forms.
const fold = (text) => [...text].map((c) => c.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase()).join("");

// For each piece, its {start, end} in `text`; null for a special or unknown token, or for part of a character.
export function locate(text, pieces) {
  const places = [];
  let folded = "", start = 0;
  for (const character of text) {
    const plain = fold(character), end = start + character.length;
    if (!plain && places.length) places.at(-1).end = end; // an accent belongs to the letter before it
    for (let count = plain.length; count--; ) places.push({ start, end });
    [folded, start] = [folded + plain, end];
  }
  let done = 0;
  return pieces.map((piece) => {
    const wanted = fold(piece.replace(/^##(?=.)/, ""));
    const at = wanted ? folded.indexOf(wanted, done) : -1;
    if (at < 0) return null;
    done = at + wanted.length;
    return { start: places[at].start, end: places[done - 1].end };
  });
}

// From BIO, BIOES or plain tags. A word takes the tag of its first piece.
export function entities(text, places, tags) {
  const found = [];
  let open = false, tagged = false, done = -1;
  places.forEach((place, at) => {
    if (!place) return;
    const joined = place.start <= done && [text[done - 1], text[place.start]].every((c) => LETTER.test(c) && !OWN_WORD.test(c));
    if (!joined) {
      const { label: tag, share: score } = tags[at];
      const [mark, label] = /^[BIESLU]-/.test(tag) ? [tag[0], tag.slice(2)] : ["I", tag];
      tagged = tag !== "O";
      if (tagged && !(open && "IEL".includes(mark) && found.at(-1).label === label)) found.push({ ...place, label, score });
      open = tagged && "BI".includes(mark);
    }
    if (tagged) found.at(-1).end = place.end;
    done = place.end;
  });
  return found;
}

export function bestAnswer(places, starts, ends) {
  let best = null;
  places.forEach((from, first) => {
    places.slice(first, first + LONGEST_ANSWER).forEach((to, more) => {
      const score = starts[first] * ends[first + more];
      if (from && to && score > (best?.score ?? -1)) best = { start: from.start, end: to.end, score };
    });
  });
  return best;
}
