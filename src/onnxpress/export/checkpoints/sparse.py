"""Export a masked language model as a SPLADE encoder, pooled in the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.sentence_transformers import Keywords, around_model
from onnxpress.export.preprocessors import text_preprocessor
from onnxpress.export.sentence_folder import SPARSE, read_sentence_folder, with_sentence_settings
from onnxpress.export.source import Library
from onnxpress.results import Prediction
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.sample import Sample


class Splade(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, pooling: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.sums = model, pooling.get("pooling_strategy") == "sum"
        self.logs_twice = pooling.get("activation_function") == "log1p_relu"

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        logits = self.model(**inputs, return_dict=True).logits * inputs["attention_mask"].unsqueeze(-1)
        # The activation is monotonic, so taking the maximum first applies it to one value instead of every token.
        weights = (logits if self.sums else logits.amax(1)).relu().log1p()
        weights = weights.log1p() if self.logs_twice else weights
        return (weights.sum(1) if self.sums else weights,)


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    sentence = read_sentence_folder(checkpoint.folder)
    if sentence and (sentence.kind != SPARSE or [step.kind for step in sentence.steps] != ["SpladePooling"]):
        raise OnnxpressError(f"{task.name} needs a masked language model, alone or followed by SpladePooling.")
    loaded = load_model(checkpoint, task)
    files = text_preprocessor(checkpoint, loaded.model, task, sentence)
    assert files.text is not None
    files = dataclasses.replace(
        files,
        text=with_sentence_settings(files.text, sentence, checkpoint.options),
        answers=AnswerSettings(most_active=sentence.max_active_dims if sentence else None),
    )
    module = Splade(loaded.model, sentence.steps[0].config if sentence else {})
    return Parts(loaded, loaded.network(module, files.inputs), files, _library)


def _library(loaded: Loaded, processor: Processor) -> Library:
    def ask(model: Any, samples: Sequence[Sample], keywords: Keywords) -> list[Prediction]:
        rows = model.encode([sample.text for sample in samples], **keywords).to_dense().tolist()
        return [Prediction(sparse={id: weight for id, weight in enumerate(row) if weight}) for row in rows]

    return around_model(loaded, SPARSE, "encode", ask)
