"""A model for the fused engine, as the plain data that a bundle stores.

A program is a list of operations on matrices, each of which refers to earlier ones by index. It holds no addresses
or buffers, only sizes, which `sizes.py` checks for consistency.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from dataclasses import dataclass
from typing import Any

SUFFIX = ".fused"  # takes the place of ".onnx", so that no other tool takes these files for a model
TOKENS = 0  # `rows_each` is a value's rows per sequence; this special value means one row per token
BATCH, REST = "batch", "rest"  # symbolic dimensions of an output's shape: the batch size, and NumPy's -1


@dataclass(frozen=True)
class Tensor:
    """A little-endian tensor, stored at `offset` in one of the model's ONNX files or, if small, inline in `base64`."""

    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    offset: int = 0
    base64: str = ""


@dataclass(frozen=True)
class Input:
    name: str
    width: int
    rows_each: int
    is_batch_second: bool  # the rows go by position first, as in nn.MultiheadAttention
    is_shared: bool  # the array has the rows of one sequence, and is broadcast over the batch


@dataclass(frozen=True)
class Constant:
    """A vector that all rows share. It is repeated to fill their width."""

    values: Tensor


@dataclass(frozen=True)
class Elementwise:
    operator: str
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    x: int
    start: int
    width: int


@dataclass(frozen=True)
class Linear:
    """Computes `x @ (weights * scales)`. Weights narrower than `x` multiply each block of its columns in turn."""

    x: int
    weights: Tensor  # [inputs, outputs]; or [outputs, blocks, inputs of a block], in uint8 with zero point 128
    scales: Tensor | None  # one for all, for each output, or for each block of each output
    is_transposed: bool  # the weights are [outputs, inputs]
    is_integer: bool  # `x` is quantized too


@dataclass(frozen=True)
class Norm:
    """Layer norm (RMS norm unless `is_centred`) over each group of `size` columns, without gain or bias."""

    x: int
    size: int
    epsilon: float
    is_centred: bool


@dataclass(frozen=True)
class Rotary:
    x: int
    cos: int
    sin: int


@dataclass(frozen=True)
class Pick:
    """Gathers tokens from each sequence: those at fixed `positions`, or the rows listed in the array `name`."""

    x: int
    rows_each: int
    positions: tuple[int, ...]
    name: str


@dataclass(frozen=True)
class Attention:
    query: int
    key: int
    value: int
    heads: int
    key_heads: int
    scale: float
    bias: str  # the name of an array that broadcasts to [batch, heads, queries, length], or ""
    reach: tuple[int, ...]  # how many positions before and after itself a query sees, or () for all


Operation = Input | Constant | Elementwise | Slice | Linear | Norm | Rotary | Pick | Attention


@dataclass(frozen=True)
class Output:
    name: str
    x: int
    shape: tuple[int | str, ...]
    is_batch_second: bool


@dataclass(frozen=True)
class Tokens:
    """The names of the arrays that describe a batch's tokens and padding. A name is empty if its array is absent."""

    kept: str  # if packed, a bool [batch, length] mask of the tokens that have a row; else int64 [batch size, length]
    is_packed: bool  # padding has no rows
    real: str  # a bool [batch, length] mask of the tokens that can be attended to, if not all can
    # Where sequences share a prefix, only its first copy has rows:
    distinct: str  # for each row, its token's number among the kept ones
    stand_ins: str  # for each kept token, its row


@dataclass(frozen=True)
class Program:
    tokens: Tokens
    operations: tuple[Operation, ...]
    outputs: tuple[Output, ...]


@dataclass(frozen=True)
class Graph:
    """A part of a fused model that ONNX Runtime runs."""

    file: str
    is_light: bool  # it multiplies by no weights, so waking a thread would take longer than it saves


@dataclass(frozen=True)
class FusedModel:
    """Graphs and programs that run in order. Each reads the model's inputs and the outputs of the parts before it."""

    parts: tuple[Graph | Program, ...]
    outputs: tuple[str, ...]


def to_json(model: FusedModel) -> str:
    def plain(item: Any) -> dict[str, Any]:
        return {"is": type(item).__name__, **vars(item)}

    return json.dumps(model, default=plain, separators=(",", ":"))


def from_json(content: bytes) -> FusedModel:
    """Parse a fused model. Raises ValueError unless each field has the type that is declared in this module."""
    model: FusedModel = _typed(json.loads(content), FusedModel)
    return model


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _typed(item: Any, wanted: Any) -> Any:
    for kind in typing.get_args(wanted) if isinstance(wanted, types.UnionType) else (wanted,):
        if type(item) is kind:
            return item
        if type(item) is list and typing.get_origin(kind) is tuple:
            return tuple(_typed(part, typing.get_args(kind)[0]) for part in item)
        if type(item) is dict and item.get("is") == kind.__name__ and dataclasses.is_dataclass(kind):
            assert isinstance(kind, type)
            return kind(**{name: _typed(item.get(name), field) for name, field in _fields(kind).items()})
    raise ValueError(f"{str(item)[:40]} is no {getattr(wanted, '__name__', 'value of the right type')}")
