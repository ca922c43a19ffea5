"""Run and trace a PyTorch model whose weight matrices stay in their files.

Each matrix is replaced by a placeholder of the same shape that takes no memory, which is enough for tracing. When the
model runs, each operator reads the real values as it needs them.
"""

from __future__ import annotations

import mmap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxpress.graph.stored import FileTensor
from onnxpress.graph.tensors import ALL, Chunked, Converted, InMemory, spans

_COMPARED_BYTES = 256
_BAND_VALUES = 1 << 24
_READ_NO_VALUES = ("__get__", "size", "dim", "numel", "is_floating_point")
_VIEWS = (torch.Tensor.T, torch.Tensor.mT, torch.Tensor.data)  # properties that read values, unlike shape or dtype
_TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


def commonest_type(stored: Sequence[FileTensor]) -> torch.dtype:
    sizes: Counter[ir.DataType] = Counter()
    for tensor in stored:
        sizes[tensor.dtype] += tensor.size
    return _TORCH_TYPES[sizes.most_common(1)[0][0]] if sizes else torch.float32


class StreamedWeights(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context manager within which the model computes with its real weights."""

    def __init__(self, model: torch.nn.Module, stored: Sequence[FileTensor]) -> None:
        """Replace the matrices of `model`, memory-mapped from `stored`, by placeholders, and make the rest fp32."""
        super().__init__()
        self._real: dict[int, Chunked] = {}  # by the address of the placeholder
        for parameter in model.parameters():
            found = _place_of(parameter, stored) or _before_narrowing(parameter, stored)
            if found is not None and parameter.dim() < 2:
                parameter.data = torch.from_numpy(found.numpy().astype(np.float32))
            elif found is not None:
                parameter.data = torch.zeros(1).expand(parameter.shape)
                is_wide = found.dtype == ir.DataType.FLOAT
                self._real[parameter.data_ptr()] = found if is_wide else Converted(found, ir.DataType.FLOAT)
        model.float()

    def _behind(self, tensor: object) -> Chunked | None:
        return self._real.get(tensor.data_ptr()) if isinstance(tensor, torch.nn.Parameter) else None

    def bind(self, graph: ir.Model) -> None:
        """Put the real weights into a graph that was traced with the placeholders."""
        for value in graph.graph.initializers.values():
            if isinstance(value.const_value, InMemory):
                address = value.const_value.read(slice(1), slice(1)).ctypes.data
                value.const_value = self._real.get(address, value.const_value)

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.__name__ in _READ_NO_VALUES and getattr(function, "__self__", None) not in _VIEWS:
            return function(*args, **kwargs)
        weight = self._behind(args[1]) if len(args) > 1 else None
        # A vocabulary's table may be larger than the memory allowed, so it is never read whole.
        if weight is not None and function is torch.nn.functional.embedding:
            ids, places = args[0].unique(return_inverse=True)
            return torch.cat([_values(weight, slice(row, row + 1)) for row in ids.tolist()])[places]
        if weight is not None and function is torch.nn.functional.linear:
            bands = spans(0, weight.height, max(_BAND_VALUES // weight.width, 1))
            result = torch.cat([args[0] @ _values(weight, rows).T for rows in bands], -1)
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return result if bias is None else result + bias
        args, kwargs = torch.utils._pytree.tree_map(self._whole, (args, kwargs))
        return function(*args, **kwargs)

    def _whole(self, argument: Any) -> Any:
        weight = self._behind(argument)
        return argument if weight is None else _values(weight, ALL).reshape(weight.dims)


def _values(weight: Chunked, rows: slice) -> torch.Tensor:
    return torch.from_numpy(weight.read(rows))


def _place_of(parameter: torch.Tensor, stored: Sequence[FileTensor]) -> FileTensor | None:
    """Find `parameter` in the files by shape, page offset and first bytes, since Transformers renames tensors."""
    if not parameter.is_contiguous() or not parameter.numel():
        return None
    start = parameter.detach().view(-1).view(torch.uint8)[:_COMPARED_BYTES].numpy()
    matches = [
        tensor
        for tensor in stored
        if (tensor.dims, tensor.nbytes) == (tuple(parameter.shape), parameter.nbytes)
        and (parameter.data_ptr() - tensor.offset) % mmap.PAGESIZE == 0  # a file is mapped from a page's start
        and np.array_equal(tensor.read_bytes(slice(0, len(start))), start)
    ]
    return _the_one(matches)


def _before_narrowing(parameter: torch.Tensor, stored: Sequence[FileTensor]) -> FileTensor | None:
    """Find the fp32 tensor that Transformers rounded to `parameter`, in a checkpoint of mixed precision."""
    if parameter.dtype == torch.float32:
        return None
    wide = [t for t in stored if (t.dtype, t.dims) == (ir.DataType.FLOAT, tuple(parameter.shape))]
    rows = parameter.detach().reshape(wide[0].height, -1) if wide else parameter

    def rounds_to_it(tensor: FileTensor) -> bool:
        return all(torch.equal(_values(tensor, band).to(parameter.dtype), rows[band]) for band in tensor.bands())

    return _the_one(list(filter(rounds_to_it, wide)))


def _the_one(matches: Sequence[FileTensor]) -> FileTensor | None:
    """Return the first match if all have the same values, as a tied table that was saved twice does; else None."""
    pairs = ((matches[0], other, band) for other in matches[1:] for band in other.bands())
    same = all(np.array_equal(first.read(band), other.read(band)) for first, other, band in pairs)
    return matches[0] if matches and same else None
