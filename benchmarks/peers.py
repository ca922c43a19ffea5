"""What a user gets without onnxpress: Transformers' exporter with its CPU fusions, then ONNX Runtime's quantizer."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from transformers.exporters import OnnxConfig, OnnxExporter

from benchmarks.results import FLOAT, QUANTIZED
from onnxpress.errors import quiet
from onnxpress.export.exporters import exporter_of
from onnxpress.export.source import Source
from onnxpress.runtime.tensors import Tensors


def torch_module(model: str, source: Source) -> torch.nn.Module:
    with quiet():
        return (
            getattr(transformers, f"AutoModel{exporter_of(source.processor.task).auto_class}")
            .from_pretrained(model)
            .eval()
        )


def peer_files(module: torch.nn.Module, source: Source, example: Tensors, folder: Path) -> dict[str, Path]:
    paths = {name: folder / f"{name.replace(' ', '-')}.onnx" for name in (FLOAT, *QUANTIZED)}
    if all(path.exists() for path in paths.values()):
        return paths
    with quiet(), contextlib.redirect_stdout(sys.stderr):
        inputs = {spec.name: torch.from_numpy(example[spec.name]) for spec in source.inputs}
        graph = OnnxExporter().export(module, inputs, config=OnnxConfig(dynamic=True, ort_fusions="cpu")).program
        for weight in graph.graph.initializers.values():
            weight.type = weight.shape = None  # the quantizer transposes some, and then trips over their old shapes
        onnx.save(ir.to_proto(graph), paths[FLOAT])
        quantize_dynamic(paths[FLOAT], paths[QUANTIZED[0]])
        # ONNX Runtime's own advice for x86 without VNNI.
        quantize_dynamic(paths[FLOAT], paths[QUANTIZED[1]], per_channel=True, reduce_range=True)
    return paths
