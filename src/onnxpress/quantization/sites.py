"""Find a model's weights and the places that read them."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.edit import FLOATS, MICROSOFT, RESHAPES, attribute, kind, operand, stored_tensor, weight_of
from onnxpress.graph.tensors import Chunked, Reshaped
from onnxpress.quantization.fragile import find_fragile

MIN_VALUES = 1024  # anything smaller is a bias, a norm or a constant
CODES = (ir.DataType.INT8, ir.DataType.UINT8)
_CONVOLUTIONS = ("Conv", "ConvTranspose", f"{MICROSOFT}.FusedConv")
VIEWS = RESHAPES | {"Transpose", "Slice", "Split"}  # a weight may pass through these on its way to a layer
_SHORTEST_ROW = 32  # the fewest values that are worth a scale of their own
# Maps other (operator, input index) pairs that take a weight to whether its output channels are on the last axis.
_OTHER_WEIGHTS = {
    **{(name, index): False for name in ("LSTM", "GRU", "RNN") for index in (1, 2)},
    **{(f"{MICROSOFT}.EmbedLayerNormalization", index): False for index in (2, 3, 4)},
    ("MatMul", 0): False,
    ("Gemm", 0): False,
    ("MatMul", 1): True,
    (f"{MICROSOFT}.Attention", 1): True,
    (f"{MICROSOFT}.FusedGemm", 1): True,
    (f"{MICROSOFT}.FusedMatMul", 1): True,
}


class Role(enum.Enum):
    MATMUL = enum.auto()  # activations @ matrix
    LOOKUP = enum.auto()  # rows of an embedding table
    DECODED = enum.auto()  # no quantized kernel: the graph turns the whole weight back into floats


@dataclass(frozen=True)
class Site:
    """One place where a node reads a weight."""

    node: ir.Node
    index: int
    role: Role
    channel_axis: int  # in the weight as stored and read as a matrix: 0 if each row is a channel, 1 if each column
    transposed: bool = False  # Transpose nodes stand between the stored weight and this node

    @property
    def dtype(self) -> ir.DataType:
        """The type that the node computes in."""
        return operand(self.node, self.index).dtype or ir.DataType.FLOAT

    @property
    def shows_channels(self) -> bool:
        """Whether the operator tells which axis holds the output channels. A view or an Einsum does not."""
        return kind(self.node) not in (*VIEWS, "Einsum")


@dataclass(frozen=True)
class Weight:
    value: ir.Value
    sites: tuple[Site, ...]
    other_readers: tuple[str, ...]  # operators that need the weight unquantized
    fragility: str | None  # why a node that reads it must stay in float

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def tensor(self) -> Chunked:
        return weight_of(self.value)

    @property
    def matrix(self) -> Chunked:
        """The weight viewed as a matrix, with its output channels as rows or columns."""
        tensor, known = self.tensor, [kind(site.node) for site in self.sites if site.shows_channels]
        if len(tensor.dims) == 2 or (known and set(known) <= {*_CONVOLUTIONS, "Gather"}):
            return tensor
        width = tensor.dims[-1] if known else _row_length(tensor.dims)
        return Reshaped(tensor, (tensor.size // width, width))

    @property
    def channel_axes(self) -> set[int]:
        return {site.channel_axis for site in self.sites}

    @property
    def names(self) -> list[str]:
        """The names that an include or exclude pattern can match for this weight."""
        return [self.name, *(name for site in self.sites for name in (site.node.name or "", site.node.op_type))]

    def has(self, role: Role) -> bool:
        return any(site.role is role for site in self.sites)

    @property
    def scales_a_table(self) -> bool:
        """Whether this weight holds the scales of a quantized embedding table, judging by lookups with the same ids."""
        for site in self.sites:
            for node in operand(site.node, 1).consumers() if site.role is Role.LOOKUP else ():
                codes = stored_tensor(node.inputs[0]) if kind(node) == "Gather" else None
                if codes is not None and codes.dtype in CODES and codes.shape[:1] == self.tensor.dims[:1]:
                    return codes.size >= 8 * self.tensor.size
        return False


def find_weights(model: ir.Model) -> list[Weight]:
    """Find every constant with at least two axes and `MIN_VALUES` values. Fill in missing element types first.

    A convolution's kernel counts at any size, since it is applied at every position.
    """
    fill_dtypes(model)
    weights, fragile = [], find_fragile(model)
    for value in model.graph.initializers.values():
        tensor = stored_tensor(value)
        is_kernel = any(kind(node) == "Conv" and index == 1 for node, index in value.uses())
        if tensor is not None and len(tensor.shape) >= 2 and tensor.size >= (1 if is_kernel else MIN_VALUES):
            readers = list(_readers(value, tuple(tensor.shape.numpy())))
            sites = _sharing_an_axis([reader for reader in readers if isinstance(reader, Site)])
            others = tuple(sorted({reader for reader in readers if isinstance(reader, str)}))
            fragility = next((fragile[site.node] for site in sites if site.node in fragile), None)
            weights.append(Weight(value, sites, others, fragility))
    return weights


def _row_length(dims: tuple[int, ...]) -> int:
    """Return the size of the fewest trailing axes that hold `_SHORTEST_ROW` values, or else of all but the first."""
    lengths = [math.prod(dims[axis:]) for axis in range(1, len(dims))]
    return min((length for length in lengths if length >= _SHORTEST_ROW), default=lengths[0])


def _sharing_an_axis(sites: list[Site]) -> tuple[Site, ...]:
    """Let sites with no channel axis of their own use another site's, since each axis costs a stored copy."""
    axis = next((site.channel_axis for site in sites if site.shows_channels), None)
    return tuple(
        site if site.shows_channels or axis is None else dataclasses.replace(site, channel_axis=axis) for site in sites
    )


def _readers(weight: ir.Value, dims: tuple[int, ...]) -> Iterator[Site | str]:
    pending, rank = [(weight, False)], len(dims)
    while pending:
        value, transposed = pending.pop()
        if value.is_graph_output():
            yield "the graph's outputs"
        for node, index in value.uses():
            operator = kind(node)
            if operator == "Identity" or (operator == "Cast" and attribute(node, "to") in FLOATS):
                pending.append((node.outputs[0], transposed))
            elif operator == "Transpose" and rank == 2:
                swaps = tuple(attribute(node, "perm", (1, 0))) == (1, 0)
                pending.append((node.outputs[0], transposed != swaps))
            elif operator == "Einsum" or (operator in VIEWS and index == 0 and _ends_in_layers(node)):
                yield Site(node, index, Role.DECODED, int(_row_length(dims) < _SHORTEST_ROW), transposed)
            else:
                yield _site(node, index, rank, transposed) or node.op_type


def _ends_in_layers(view: ir.Node) -> bool:
    """Whether every use of the view's outputs is as a layer's weight."""
    pending = list(view.outputs)
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for node, index in value.uses():
            if index == 0 and kind(node) in (*VIEWS, "Identity", "Cast"):
                pending += node.outputs
            elif kind(node) != "Einsum" and _site(node, index, rank=2, transposed=False) is None:
                return False
    return True


def _site(node: ir.Node, index: int, rank: int, transposed: bool) -> Site | None:
    operator = kind(node)
    if operator in ("MatMul", "Gemm") and index == 1 and rank == 2:
        role, by_columns = Role.MATMUL, not attribute(node, "transB", 0)
    elif operator == "Gather" and index == 0:
        first_axis = attribute(node, "axis", 0) % rank == 0
        if not first_axis and rank != 2:
            return None
        role, by_columns = Role.LOOKUP if first_axis and rank == 2 else Role.DECODED, not first_axis
    elif operator in _CONVOLUTIONS and index == 1:
        role, by_columns = Role.DECODED, False
    elif (operator, index) in _OTHER_WEIGHTS:
        flipped = bool(attribute(node, "transB" if index else "transA", 0))
        role, by_columns = Role.DECODED, _OTHER_WEIGHTS[operator, index] != flipped
    else:
        return None
    return Site(node, index, role, int(by_columns != transposed), transposed)
