"""Add pooling to an ONNX file that outputs token states, as the sentence-transformers files beside it specify."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.loading import traced_example
from onnxpress.export.checkpoints.pooling import SENTENCE, TOKENS, sentence_head, write_sentence_files
from onnxpress.export.checkpoints.sentences import POOLING_INPUT
from onnxpress.export.sentence_folder import SentenceFolder
from onnxpress.export.source import SourceOptions
from onnxpress.export.tracing.runner import OPSETS, TorchRunner
from onnxpress.graph.edit import Builder, opset, replace, sort_and_prune
from onnxpress.graph.opsets import with_opset
from onnxpress.graph.parts import side_by_side
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec, input_specs, output_names
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.tensors import Runner, Tensors

HIDDEN, _MASK = "last_hidden_state", "mask_to_pool_by"


class FilePooling:
    def __init__(self, model: ir.Model, sentence: SentenceFolder, options: SourceOptions, text: TextSettings) -> None:
        stated = (step.config.get(f"{word}embedding_dimension") for step in sentence.steps for word in ("", "word_"))
        self._width = next(filter(None, stated), 0)
        has_ports = HIDDEN in output_names(model) and any(spec.name == "attention_mask" for spec in input_specs(model))
        if not has_ports or not self._width:
            raise OnnxpressError(
                f"To pool as modules.json says, the file needs attention_mask and {HIDDEN}, and the folder a Pooling "
                "module. Build from the checkpoint, or use --task tensors."
            )
        self._sentence, self._options = sentence, options
        self._head = sentence_head(sentence, options, "mean", text.pad_left)
        self.new_inputs = [] if text.pools_prompt else [POOLING_INPUT]
        tokens = InputSpec(TOKENS, np.dtype(np.float32), (BATCH, LENGTH, self._width))
        inputs = [tokens, dataclasses.replace(POOLING_INPUT, name=_MASK), *self.new_inputs]
        self._runner = TorchRunner(_Head(self._head), inputs, [SENTENCE])

    def save(self, bundle: Path) -> None:
        write_sentence_files(bundle, self._sentence, self._head, self._options, self._width)

    def after(self, run: Runner) -> Runner:
        def pooled(feed: Tensors) -> Tensors:
            outputs = run(feed)
            return {**outputs, **self._runner({**feed, TOKENS: outputs[HIDDEN], _MASK: feed["attention_mask"]})}

        return pooled

    def added_to(self, model: ir.Model) -> ir.Model:
        model = with_opset(model, OPSETS[0], "Pooling")
        head = self._runner.export(traced_example(self._runner), opset(model)).graph
        tokens, mask = head.graph.inputs[:2]
        ports = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        build = Builder(side_by_side(model, head))
        replace(tokens, build.cast(ports[HIDDEN], ir.DataType.FLOAT))
        replace(mask, build.cast(ports["attention_mask"], ir.DataType.INT64))
        for value in (tokens, mask):
            model.graph.inputs.remove(value)
        sort_and_prune(model)
        return model


class _Head(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, head: torch.nn.Sequential) -> None:
        super().__init__()
        self.head = head

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return (self.head({**inputs, "attention_mask": inputs[_MASK]})[SENTENCE],)
