// From tokens to places in the visitor's text. Transformers.js gives no offsets, so they are found by searching.
// Thai, Lao, Tibetan, Myanmar and Khmer; then Chinese and Japanese with their punctuation. Korean has spaces.
const UNSPACED = /[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uff9f\u{20000}-\u{323af}]/u;
const REACH = 1000; // characters that no token spells, past which a piece is not looked for

// As little as any tokenizer keeps: no case, accents, compatibility forms, spaces or control characters.
const fold = (text) => [...text].map((c) => c.normalize("NFKD").replace(/[\p{M}\p{Cc}\p{Cf}\s]/gu, "").toLowerCase()).join("");

// For each piece, its {start, end} in `text`; null for one that is blank or not there.
export function locate(text, pieces) {
  const places = [];
  let folded = "", start = 0;
  for (const character of text) {
    const plain = fold(character), end = start + character.length;
    if (/\p{M}/u.test(character) && places.at(-1)?.end === start) places.at(-1).end = end; // an accent belongs to its letter
    for (let count = plain.length; count--; ) places.push({ start, end });
    [folded, start] = [folded + plain, end];
  }
  let done = 0;
  return pieces.map((piece) => {
    const wanted = fold(piece.replace(/^##(?=.)/, ""));
    const skipped = wanted ? folded.slice(done, done + REACH + wanted.length).indexOf(wanted) : -1;
    if (skipped < 0) return null;
    done += skipped + wanted.length;
    return { start: places[done - wanted.length].start, end: places[done - 1].end };
  });
}

// The place of each of the `tokens` that pieces.js gives.
export function placeTokens(text, tokens) {
  const places = locate(text, tokens.map(({ piece }) => piece));
  tokens.forEach(({ sharesPiece }, at) => sharesPiece && (places[at] = places[at - 1]));
  return places;
}

// The numbers of the tokens that begin words. Some tokenizers take a whole text for one word, so spaces may count too.
export function wordStarts(text, tokens, places, spacesStartWords) {
  // A space that the tokenizer puts in front of the text is a word of its own only before an ASCII letter, as in Python.
  const isAfterSpace = ({ start }) => (start ? text[start - 1] === " " : /^\p{ASCII}/u.test(text));
  const followsSpace = (at) => places[at] && !tokens[at].sharesPiece && isAfterSpace(places[at]);
  // In a script without spaces, any token may start a word, unless it starts with a vowel sign or an accent.
  const isUnspaced = (at) => {
    if (!places[at] || tokens[at].sharesPiece) return false;
    const { start } = places[at], [before, own] = [[...text.slice(Math.max(start - 2, 0), start)].at(-1), [...text.slice(start, start + 2)][0]];
    return UNSPACED.test((before ?? "") + own) && !/\p{M}/u.test(own);
  };
  // A mark that the tokenizer puts before such a text spells nothing, and the next token is the one that is tagged.
  const isAddedMark = (at) => !at && !places[0] && places[1]?.start === 0 && isUnspaced(1);
  const opens = (at) => tokens[at].opensWord || isUnspaced(at) || (spacesStartWords && (tokens[at].holdsSpace || followsSpace(at)));
  return [...tokens.keys()].filter((at) => opens(at) && !isAddedMark(at));
}

// From BIO, BIOES or plain tags. A word takes the tag of its first token, and an entity the mean score of its words.
export function entities(places, tags, starts) {
  const found = [];
  let open = false;
  starts.forEach((first, word) => {
    const { label: tag, share } = tags[first];
    const [mark, label] = /^[BIESLU]-/.test(tag) ? [tag[0], tag.slice(2)] : ["I", tag];
    if (tag !== "O") {
      if (!(open && "IEL".includes(mark) && found.at(-1).label === label)) found.push({ label, first, shares: [] });
      found.at(-1).shares.push(share);
      found.at(-1).after = starts[word + 1] ?? places.length;
    }
    open = tag !== "O" && "BI".includes(mark);
  });
  return found.flatMap(({ label, first, after, shares }) => {
    const own = places.slice(first, after).filter(Boolean), score = shares.reduce((a, b) => a + b) / shares.length;
    return own.length ? [{ start: own[0].start, end: own.at(-1).end, label, score }] : [];
  });
}

export function bestAnswer(places, longest, starts, ends) {
  let best = null;
  places.forEach((from, first) => {
    places.slice(first, first + longest).forEach((to, more) => {
      const score = starts[first] * ends[first + more];
      if (from && to && score > (best?.score ?? -1)) best = { start: from.start, end: to.end, score };
    });
  });
  return best;
}
