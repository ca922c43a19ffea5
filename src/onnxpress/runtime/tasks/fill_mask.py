"""Masked language modelling: the likeliest words for a text's mask token."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxpress.answer_kinds import LABELS
from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Label, Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, Usage
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.sample import TEXTS, Sample
from onnxpress.runtime.tasks.scoring import same_label, softmax
from onnxpress.runtime.tensors import Tensors

_TOP_WORDS = 5


class FillMaskProcessor(TextProcessor):
    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self._mask = self.tokenizer.settings.mask_token or ""
        if (mask_id := self.tokenizer.token_to_id(self._mask)) is None:
            raise OnnxpressError(
                "The model's tokenizer_config.json names no mask token. Add it, or choose another --task."
            )
        self._mask_id: int = mask_id

    def sample(self, item: object, call: Call) -> Sample:
        sample = super().sample(item, call)
        if self.tokenize(sample).ids.count(self._mask_id) != 1:
            raise OnnxpressError(f"Each text must hold {self._mask} exactly once, within the model's maximum length.")
        return sample

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        is_mask = (batch.feed["input_ids"][row] == self._mask_id) & (batch.feed["attention_mask"][row] == 1)
        return {"logits": outputs["logits"][row, is_mask.argmax()]}

    def suited(self, sample: Sample) -> Sample:
        """Mask the middle token of a text that has no mask token."""
        tokens, text = self.tokenize(sample), sample.text or ""
        if self._mask_id in tokens.ids:
            return sample
        start, end = tokens.offsets[len(tokens) // 2]
        return dataclasses.replace(sample, text=f"{text[:start]}{self._mask}{text[end:]}")


def _predict(answer: Answer, processor: Processor) -> Prediction:
    scores = softmax(answer.values)
    best = np.argsort(-scores, kind="stable")[:_TOP_WORDS]
    return Prediction(labels=tuple(Label(processor.decode([int(index)]), float(scores[index])) for index in best))


_EXAMPLE = '["Paris is the [MASK] of France."]'
TASK = Task(
    name="fill-mask",
    processor=FillMaskProcessor,
    columns=TEXTS,
    token_outputs=("logits",),
    predict=_predict,
    answer=LABELS,
    # Near ties are common among words.
    metric=Metric("top word agreement", same_label, 0.95, "the same word on {count} of {samples}", counts_samples=True),
    takes_any_graph=True,
    usage=Usage(_EXAMPLE, tokenizer_arguments=_EXAMPLE, browser_arguments=_EXAMPLE),
)
