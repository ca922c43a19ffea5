"""What a user gets from OpenVINO: the PyTorch model at the engine's defaults, and after NNCF's static int8."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import nncf
import openvino
import torch

from benchmarks.results import OPENVINO_FLOAT, OPENVINO_INT8
from onnxpress.runtime.tensors import Tensors


class _Positional(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *values: torch.Tensor) -> torch.Tensor:
        return self.module(**dict(zip(self.names, values, strict=True)))[0]


def openvino_files(module: torch.nn.Module, feeds: Sequence[Tensors], folder: Path) -> dict[str, Path]:
    """`feeds` calibrate. They hold one sample each, and only the module's inputs."""
    paths = {OPENVINO_FLOAT: folder / "openvino.xml", OPENVINO_INT8: folder / "openvino-int8.xml"}
    if all(path.exists() for path in paths.values()):
        return paths
    # With padding, so that the trace keeps the mask.
    example = {name: torch.from_numpy(array).repeat_interleave(2, 0) for name, array in feeds[0].items()}
    if "attention_mask" in example:
        example["attention_mask"][1, -1] = 0
    shapes = [[-1, *value.shape[1:]] if value.is_floating_point() else [-1, -1] for value in example.values()]
    wrapped = _Positional(module, list(example)).eval()
    model = openvino.convert_model(wrapped, example_input=tuple(example.values()), input=shapes)
    for port, name in zip(model.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    model.output(0).get_tensor().set_names({next(iter(module(**example)))})
    quantized = nncf.quantize(model, nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(feeds))
    for name, result in ((OPENVINO_FLOAT, model), (OPENVINO_INT8, quantized)):
        openvino.save_model(result, paths[name], compress_to_fp16=False)
    return paths


class OpenVinoSession:
    def __init__(self, path: Path, threads: int) -> None:
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        self._model = openvino.Core().compile_model(path, "CPU", settings)
        self._request = self._model.create_infer_request()

    def __call__(self, feed: Tensors) -> Tensors:
        results = self._request.infer([feed[port.any_name] for port in self._model.inputs], share_inputs=True)
        return {self._model.output(0).any_name: results[0]}
