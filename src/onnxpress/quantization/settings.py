"""The user's quantization settings, validated when they are created."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.precisions import Precision
from onnxpress.targets import Target

GRANULARITIES = ("tensor", "channel", "block")
BLOCK_SIZES = (16, 32, 64, 128, 256)  # the ones that every runtime has kernels for
DEFAULT_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Filter:
    """Include and exclude patterns. They are shell-style, and match a weight's name, a node's name or an operator."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def objection(self, names: Iterable[str]) -> str | None:
        """Return the reason that a weight or node with any of `names` must not be quantized, or None if it may be."""
        names = tuple(names)
        for pattern in self.exclude:
            if _matches(pattern, names):
                return f"excluded by {pattern!r}"
        if self.include and not any(_matches(pattern, names) for pattern in self.include):
            return "not included"
        return None

    def refuse_idle_patterns(self, model: ir.Model) -> None:
        nodes = model.graph.all_nodes()
        names = (*model.graph.initializers, *(name for node in nodes for name in (node.name or "", node.op_type)))
        for pattern in (*self.include, *self.exclude):
            if not _matches(pattern, names):
                raise OnnxpressError(
                    f"The pattern {pattern!r} matches no weight, node or operator in this model. A pattern must "
                    "match a whole name, as '*layer.0.*' does; `onnxpress quantize --dry-run` lists the names."
                )


def _matches(pattern: str, names: tuple[str, ...]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


@dataclass(frozen=True)
class Settings:
    precision: Precision
    target: Target
    granularity: str | None = None  # None leaves it to each scheme
    block_size: int | None = None
    symmetric: bool = True
    filter: Filter = Filter()
    is_measured: bool = False  # the file will be tested on real inputs, so kernels may round its activations
    independent_rows: bool = False  # the task guarantees that no row of a batch affects another

    def __post_init__(self) -> None:
        if self.granularity not in (None, *GRANULARITIES):
            raise unknown_choice("granularity", self.granularity, GRANULARITIES)
        if self.block_size not in (None, *BLOCK_SIZES):
            raise unknown_choice("block size", self.block_size, map(str, BLOCK_SIZES))
        if self.block_size is not None and self.granularity not in (None, "block"):
            raise OnnxpressError(f"A block size means nothing with --granularity {self.granularity}. Leave one out.")

    @property
    def asked_granularity(self) -> str | None:
        return self.granularity or ("block" if self.block_size else None)
