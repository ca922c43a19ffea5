"""Run a torch module on arrays, and trace it into a graph."""

from __future__ import annotations

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.source import Export
from onnxpress.export.tracing.guards import assumptions_of, refuse_frozen_axes
from onnxpress.export.tracing.user_lines import at_line, causes, failing_line
from onnxpress.graph.edit import opset as opset_of
from onnxpress.graph.edit import replace
from onnxpress.graph.normalize import normalize, strip_traces
from onnxpress.graph.ports import InputSpec
from onnxpress.graph.tensors import InMemory
from onnxpress.runtime.tensors import Array

OPSETS = range(18, 24)  # what torch's exporter writes


def check_opset(opset: int) -> None:
    if opset not in OPSETS:
        raise OnnxpressError(f"Opset {opset} cannot be exported. Choose one from {OPSETS[0]} to {OPSETS[-1]}.")


class TorchRunner:
    """Runs and exports a `module` that takes one dict of inputs and returns a tuple."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[InputSpec], outputs: Sequence[str]) -> None:
        self.module, self.inputs, self.outputs = module.eval(), inputs, outputs

    def __call__(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with torch.no_grad(), quiet():
                results = self.module(self._tensors(feed))
        except OnnxpressError:
            raise
        except Exception as error:  # the model's own code may raise anything
            where = at_line(failing_line(error))
            raise OnnxpressError(f"PyTorch fails on this input{where}: {first_line(error)}") from error
        return {name: tensor.detach().numpy() for name, tensor in zip(self.outputs, results, strict=True)}

    def _tensors(self, feed: Mapping[str, Array]) -> dict[str, torch.Tensor]:
        return {spec.name: torch.from_numpy(np.array(feed[spec.name], spec.dtype, order="C")) for spec in self.inputs}

    def export(self, example: Mapping[str, Array], opset: int) -> Export:
        """Trace the module to ONNX. No free size in `example` may be 1 or equal another, or tracing specializes."""
        dynamic = {
            spec.name: {axis: torch.export.Dim.AUTO for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
            for spec in self.inputs
        }
        try:
            with torch.no_grad(), quiet(), plain_layers(self.module), contextlib.redirect_stderr(io.StringIO()):
                traced = torch.export.export(
                    self.module, (self._tensors(example),), dynamic_shapes=(dynamic,), strict=False
                )
                refuse_frozen_axes(traced, self.inputs)
                # Our own clean-up follows. torch's would read every weight, and lose its name.
                model: ir.Model = torch.onnx.export(
                    traced,
                    input_names=[spec.name for spec in self.inputs],
                    output_names=list(self.outputs),
                    opset_version=opset,
                    custom_translation_table={torch.ops.aten._is_all_true.default: _all_true},
                    optimize=False,
                    verbose=False,
                ).model
        except OnnxpressError:
            raise
        except Exception as error:  # tracing runs the model's own code, which may raise anything
            raise _export_error(error) from error
        if opset_of(model) != opset:
            raise OnnxpressError(f"This model cannot be written in opset {opset}. Try --opset {opset_of(model)}.")
        self._name_lengths(model)
        _adopt_weights(model)
        normalize(model)
        strip_traces(model)
        return Export(model, functools.partial(assumptions_of, traced, self.inputs, example))

    def _name_lengths(self, model: ir.Model) -> None:
        names: dict[str, int | str] = {}
        for value, spec in zip(model.graph.inputs, self.inputs, strict=True):
            names |= {str(old): new for old, new in zip(value.shape or (), spec.shape, strict=True)}
            value.shape = ir.Shape(spec.shape)
        for value in model.graph.outputs:
            lengths = enumerate(value.shape or ())
            value.shape = ir.Shape(
                [dim if isinstance(dim, int) else names.get(str(dim), f"{value.name}_{axis}") for axis, dim in lengths]
            )


def _all_true(condition: Any) -> Any:
    """Translate aten._is_all_true, which assertions trace to. The exporter drops them, but needs a translation."""
    op: Any = opset18
    return op.Cast(op.ReduceMin(op.Cast(condition, to=ir.DataType.INT32), keepdims=0), to=ir.DataType.BOOL)


def _export_error(error: BaseException) -> OnnxpressError:
    line, cause = failing_line(error), causes(error)[-1]
    reason = first_line(cause).rstrip(". ")
    if "DataDependent" in type(cause).__name__:
        reason = "Python code there depends on a tensor's values, which a graph cannot follow (torch.where can)"
    elif missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", reason):
        reason = f"ONNX has no operator for {missing[1]}"
    way_out = "Change that line, or if" if line else "If"
    return OnnxpressError(
        f"PyTorch cannot export this model{at_line(line, quoted=True)}: {reason}. "
        f"{way_out} another tool can export it, give onnxpress the .onnx file."
    )


@contextlib.contextmanager
def plain_layers(module: torch.nn.Module) -> Iterator[None]:
    """Stop torch.nn's attention from calling fused kernels that ONNX lacks, and recurrent layers from unrolling."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
            from torch.export import _patches  # what torch.onnx.export uses when it does the tracing itself

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def _adopt_weights(model: ir.Model) -> None:
    """Make the initializers share the parameters' memory, restore their names, and merge tied weights."""
    first: dict[object, ir.Value] = {}
    for value in list(model.graph.initializers.values()):
        assert value.const_value is not None
        array = value.const_value.numpy()
        value.const_value = InMemory(array) if array.ndim > 1 and array.size else ir.Tensor(array)
        name = (value.name or "").removeprefix("model.")
        value.name = value.name if name in model.graph.initializers else name
        original = first.setdefault((array.ctypes.data, array.shape, array.strides, array.dtype), value)
        if original is not value:
            replace(value, original)


def use_threads(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
