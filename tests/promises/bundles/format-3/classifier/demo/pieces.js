// What Python's tokenizer tells of each token of a text, and Transformers.js does not: what it spells, and its word.
import { LONGEST_CHARACTER } from "./tokens.js";

const AFTER_A_SPACE = /^[▁Ġ ]/; // as SentencePiece and byte-level vocabularies spell one

// For each token: the `piece` of text that it spells, whether it `opensWord` for the pre-tokenizer, and whether it
// `holdsSpace` in front. Tokens that spell a character together give the piece once, and the rest say `sharesPiece`.
export function spell(tokenizer, text) {
  const { model } = tokenizer._tokenizer, tokens = withWords(tokenizer._tokenizer, text.replace(/\p{Surrogate}/gu, "?"));
  const ids = tokens.map(({ token }) => model.tokens_to_ids.get(token) ?? model.unk_token_id);
  const decoded = (from, to) => tokenizer.decode(ids.slice(from, to), { clean_up_tokenization_spaces: false });
  let done = 0;
  return tokens.map(({ token, word, opensWord }, at) => {
    const marks = { opensWord, holdsSpace: AFTER_A_SPACE.test(token) };
    if (at < done) return { ...marks, piece: "", sharesPiece: true };
    done = at + 1;
    if (ids[at] === model.unk_token_id) return { ...marks, piece: (word ?? token).replaceAll("▁", " ") };
    // A token may end one character and begin the next, so that several characters pass before both end together.
    const last = Math.min(at + 4 * LONGEST_CHARACTER, ids.length);
    let piece = decoded(at, done);
    while (piece.endsWith("\uFFFD") && done < last) piece = decoded(at, ++done);
    return { ...marks, piece };
  });
}

// The tokenizer's own steps, with its model called a word at a time. `word` is set if it is all one token.
function withWords(core, text) {
  const model = (words) =>
    words.flatMap((word) => core.model([word]).map((token, at, all) => ({ token, opensWord: !at, word: all.length === 1 ? word : null })));
  const found = Object.create(core, { model: { value: model } }).encode_text(text);
  return found.map((item) => (typeof item === "string" ? { token: item, opensWord: true } : item)); // an added token
}
