"""Token classification, such as named entity recognition: find the labelled spans in a text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Encoding

from onnxpress.answer_kinds import SPANS
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction, Span
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.processor import Processor, Scorer, Task, Usage
from onnxpress.runtime.processors.truncation import Windows
from onnxpress.runtime.processors.windows import WindowedProcessor
from onnxpress.runtime.sample import TAGGED_TEXTS, Sample
from onnxpress.runtime.tasks.scoring import label_index, label_name, same_label, softmax
from onnxpress.runtime.tensors import Array

# Thai, Lao, Tibetan, Myanmar and Khmer; then Chinese and Japanese with their punctuation. Korean has spaces.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U000323af]"
)
_SPACE_MARKS = ("▁", "Ġ")  # a space, as SentencePiece and byte-level vocabularies spell it


class TaggingProcessor(WindowedProcessor):
    def join(self, answers: Iterator[Answer], windows: Windows) -> Prediction:
        return Prediction(spans=without_overlaps([_predict(answer, self).spans or () for answer in answers]))


def without_overlaps(by_window: Sequence[Sequence[Span]]) -> tuple[Span, ...]:
    """Merge the windows' entities. Of two that overlap, keep the longer or higher-scoring, as Transformers does."""
    found = [(span, number) for number, spans in enumerate(by_window) for span in spans]
    kept: list[tuple[Span, int]] = []
    for span, number in sorted(found, key=lambda item: item[0].start):
        last, window = kept[-1] if kept else (span, number)
        if window == number or (span.start >= last.end and (span.start, span.end) != (last.start, last.end)):
            kept.append((span, number))
        elif (len(span.text), span.score) > (len(last.text), last.score):
            kept[-1] = span, number
    return tuple(span for span, _ in kept)


def _entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return (type, first word, last word) for each entity in BIO, BIOES or plain tags."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for index, tag in enumerate(tags):
        mark, name = (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("I", tag)
        if is_open and mark in "IEL" and found[-1][0] == name:
            found[-1] = (name, found[-1][1], index)
        elif tag != "O":
            found.append((name, index, index))
        is_open = tag != "O" and mark in "BI"
    return found


def _words(tokens: Encoding, text: str, spaces_start_words: bool) -> list[list[int]]:
    """Group token indices by word. Some tokenizers see a whole text as one word, so spaces can split words too."""
    words: list[list[int]] = []
    previous, offsets, spellings = None, tokens.offsets, tokens.tokens
    for index, (word, (start, _)) in enumerate(zip(tokens.word_ids, offsets, strict=True)):
        if word is None:
            continue
        if spellings[index] in _SPACE_MARKS and _UNSPACED.match(text, start):
            continue  # the tokenizer put this mark before the text, and the next token is the one that is tagged
        is_at_a_space = spaces_start_words and (start == 0 or " " in text[start - 1 : start + 1])
        is_next_byte = previous == (word, start) and not text[start : start + 1].isascii()
        is_boundary = is_at_a_space or _may_start_a_word(text, start)
        if previous is None or word != previous[0] or (is_boundary and not is_next_byte):
            words.append([])
        words[-1].append(index)
        previous = word, start
    return words


def _may_start_a_word(text: str, start: int) -> bool:
    """In a script without spaces, any token may start a word, unless it starts with a vowel sign or an accent."""
    is_unspaced = _UNSPACED.search(text, max(start - 1, 0), start + 1) is not None
    return is_unspaced and start < len(text) and not unicodedata.category(text[start]).startswith("M")


def _predict(answer: Answer, processor: Processor) -> Prediction:
    assert answer.tokens is not None and processor.text_settings is not None
    offsets, text = answer.tokens.offsets, answer.sample.text or ""
    pieces = _words(answer.tokens, text, processor.text_settings.spaces_start_words)
    scores = softmax(answer.values[[indices[0] for indices in pieces]])  # a word takes the tag of its first piece
    spans = []
    for name, first, last in _entities([label_name(index, processor.labels) for index in scores.argmax(1)]):
        start, end = offsets[pieces[first][0]][0], offsets[pieces[last][-1]][1]
        start += len(text[start:end]) - len(text[start:end].lstrip())
        end = start + len(text[start:end].rstrip())
        spans.append(Span(text[start:end], start, end, float(scores[first : last + 1].max(1).mean()), name))
    return Prediction(spans=tuple(spans))


def _by_entities(processor: Processor) -> Metric:
    """Return an entity-level F1 metric. Tag agreement would hide lost entities, as most tokens are in none."""

    def found(answers: Sequence[Answer]) -> set[tuple[int, int, int, str | None]]:
        spans = (_predict(answer, processor).spans or () for answer in answers)
        return {(number, span.start, span.end, span.label) for number, own in enumerate(spans) for span in own}

    def f1(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
        theirs, ours = found(expected), found(actual)
        return 2 * len(theirs & ours) / (len(theirs) + len(ours)) if theirs or ours else 1.0

    def kept(expected: Sequence[Answer], actual: Sequence[Answer]) -> list[tuple[object, bool]]:
        ours = found(actual)
        return [(entity[-1], entity in ours) for entity in found(expected)]

    names: dict[object, str] = {name: name for tag in processor.labels for name, _, _ in _entities([tag])}
    words = "an F1 of {value:.3f} against the original's entities in {samples}"
    return Metric("entity agreement", f1, 0.92, words, classes=kept, class_names=names)


def _tagged(samples: Sequence[Sample]) -> list[Sample]:
    return [Sample(" ".join(s.tokens), tokens=s.tokens, tags=s.tags) for s in samples if s.tokens and s.tags]


def _counts(answers: Sequence[Answer], processor: Processor) -> Array:
    """Count the correct, predicted and true entities of each text. Truncated words do not count."""
    rows = []
    for answer in answers:
        assert answer.tokens is not None and answer.sample.tokens and answer.sample.tags
        starts = np.cumsum([0, *(len(word) + 1 for word in answer.sample.tokens[:-1])])
        firsts = [answer.tokens.char_to_token(int(start)) for start in starts]
        if len(firsts) != len(answer.sample.tags):
            raise OnnxpressError("a row has more or fewer tags than tokens")
        seen = [(first, tag) for first, tag in zip(firsts, answer.sample.tags, strict=True) if first is not None]
        truth = set(_entities([processor.labels[label_index(tag, processor)] for _, tag in seen]))
        found = set(_entities([label_name(answer.values[first].argmax(), processor.labels) for first, _ in seen]))
        rows.append((len(truth & found), len(found), len(truth)))
    return np.array(rows, float)


_EXAMPLE = '["Ada Lovelace was born in London."]'

TASK = Task(
    name="token-classification",
    processor=TaggingProcessor,
    columns=TAGGED_TEXTS,
    token_outputs=("logits",),
    predict=_predict,
    answer=SPANS,
    metric=Metric("tag agreement", same_label, 0.98, "the same tag on {value:.1%} of the tokens in {samples}"),
    pruned_metric=_by_entities,
    scorer=Scorer("entity F1", _tagged, _counts, lambda rows: float(2 * rows[:, 0].sum() / max(rows[:, 1:].sum(), 1))),
    has_labels=True,
    takes_any_graph=True,
    decisions=WindowedProcessor.decisions,
    usage=Usage(_EXAMPLE, tokenizer_arguments=_EXAMPLE, browser_arguments=_EXAMPLE),
)
