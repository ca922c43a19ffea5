"""What a rewrite is given, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.runtime.tensors import Array

# Runs a small model on some inputs. Raises OnnxpressError if it cannot.
Evaluate = Callable[[ir.Model, Mapping[str, Array]], list[Array]]


@dataclass(frozen=True)
class Context:
    evaluate: Evaluate
    why_keep_padding: str = ""  # if it is to be kept
    generates: bool = False  # the graph is a decoder, or ends in one, and is to get a cache
    exact_at_padding: bool = True  # outputs keep their values at padded positions, and in rows that are all padding
    binary_inputs: frozenset[str] = frozenset()  # masks that a tokenizer makes, which hold only 0 and 1


@dataclass(frozen=True)
class Outcome:
    count: int
    candidates: int | None = None  # how many places looked as if they might match, where that can be told
    reason: str = ""  # why some did not
    keeps_padding: bool = False  # it would do more if the values at padded positions could change


@dataclass(frozen=True)
class Rewrite:
    """A change to the graph that keeps its answers. `apply` edits it in place, and leaves it sorted and pruned."""

    id: str  # stable, for code to tell rewrites apart
    name: str  # for people, and free to change
    apply: Callable[[ir.Model, Context], Outcome]
