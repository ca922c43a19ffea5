"""Find tensors in an ONNX file that has been written, so that the fused engine reads the same bytes."""

from __future__ import annotations

import base64
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import stored_tensor
from onnxpress.graph.reading import read_model
from onnxpress.graph.stored import FileTensor
from onnxpress.graph.tensors import chunked
from onnxpress.runtime.fused.program import Tensor
from onnxpress.runtime.tensors import Array

_COMPARED = slice(16)  # only these rows are compared, since requantizing whole weights would double the time to write


class WrittenTensors:
    def __init__(self, path: Path) -> None:
        self._written = {name: value.const_value for name, value in read_model(path).model.graph.initializers.items()}

    def describe(self, value: ir.Value) -> Tensor:
        tensor = stored_tensor(value)
        assert tensor is not None
        if (found := self._find(value)) is None:
            return inline(tensor.numpy())
        return Tensor(found.dtype.numpy().name, found.dims, found.path.name, found.offset)

    def refer_to(self, model: ir.Model) -> None:
        """Turn `model`'s weights into external data that points into the written file."""
        for name, value in model.graph.initializers.items():
            if (found := self._find(value)) is not None:
                place = (found.path.name, found.offset, found.nbytes)
                value.const_value = ir.ExternalTensor(*place, found.dtype, shape=ir.Shape(found.dims), name=name)

    def _find(self, value: ir.Value) -> FileTensor | None:
        tensor, found = stored_tensor(value), self._written.get(value.name or "")
        if tensor is None or not isinstance(found, FileTensor):
            return None
        is_alike = (found.dtype, found.dims) == (tensor.dtype, tensor.shape.numpy())
        return found if is_alike and np.array_equal(found.read(_COMPARED), chunked(tensor).read(_COMPARED)) else None


def inline(values: Array) -> Tensor:
    return Tensor(values.dtype.name, values.shape or (1,), base64=base64.b64encode(values.tobytes()).decode())
