"""Speech recognition with a CTC model, which predicts a token or a blank for each audio frame."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from onnxpress.answer_kinds import TEXT
from onnxpress.call import Call
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.audio import AudioProcessor
from onnxpress.runtime.processors.chunks import transcribe_in_chunks
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Scorer, Task, Usage
from onnxpress.runtime.processors.tokenization import parse_tokenizer
from onnxpress.runtime.sample import SPEECH, Sample
from onnxpress.runtime.tasks.scoring import labelled, same_label
from onnxpress.runtime.tensors import Array, Runner, Tensors


class CtcProcessor(AudioProcessor):
    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self._tokenizer = parse_tokenizer(files.read("tokenizer.json"))  # its decoder merges repeats and drops blanks

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        if not self.settings.reads_whole:
            return super().predict(run, samples, call)
        transcribe = functools.partial(super().predict, run)
        return transcribe_in_chunks(samples, self.extractor.max_seconds, transcribe, call)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        mask = batch.feed.get("attention_mask")
        frames = None if mask is None else self._frames(int(mask[row].sum()))
        return {name: array[row, :frames] for name, array in outputs.items()}

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._tokenizer.decode(ids, skip_special_tokens=False).split())

    def _frames(self, length: int) -> int:
        for kernel, stride in zip(self.config.get("conv_kernel", ()), self.config.get("conv_stride", ()), strict=True):
            length = (length - kernel) // stride + 1
        return length


def _transcribe(answer: Answer, processor: Processor) -> str:
    return processor.decode(answer.values.argmax(-1).tolist())


def _word_errors(answers: Sequence[Answer], processor: Processor) -> Array:
    pairs = [(words(answer.sample.label or ""), words(_transcribe(answer, processor))) for answer in answers]
    return np.array([(edit_distance(spoken, found), len(spoken)) for spoken, found in pairs], float)


def words(text: str) -> list[str]:
    """Split a transcript into words for scoring, ignoring case, apostrophes and punctuation, which many models omit."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(letter).startswith("P") else letter for letter in folded).split()


def edit_distance(left: Sequence[str], right: Sequence[str]) -> int:
    above = list(range(len(right) + 1))
    for count, word in enumerate(left, 1):
        row = [count]
        for place, other in enumerate(right):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
        above = row
    return above[-1]


TASK = Task(
    name="automatic-speech-recognition",
    processor=CtcProcessor,
    columns=SPEECH,
    predict=lambda answer, processor: Prediction(text=_transcribe(answer, processor)),
    answer=TEXT,
    # This metric is strict: a letter that shifts by one frame lowers it, yet changes no word.
    metric=Metric("frame agreement", same_label, 0.98, "the same letter in {value:.1%} of the frames of {samples}"),
    scorer=Scorer(
        "word error rate", labelled, _word_errors, lambda rows: float(rows[:, 0].sum() / max(rows[:, 1].sum(), 1))
    ),
    decisions=lambda processor: processor.extractor.decisions(),
    usage=Usage('["speech.wav"]'),
)
