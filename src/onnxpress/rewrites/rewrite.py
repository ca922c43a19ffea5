"""What a rewrite is given and what it reports, and the loop that replaces nodes one by one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder, replace, sort_and_prune
from onnxpress.graph.shapes import Shapes
from onnxpress.runtime.tensors import Array

# Runs a small model on some inputs. Raises OnnxpressError if it cannot.
Evaluate = Callable[[ir.Model, Mapping[str, Array]], list[Array]]


@dataclass(frozen=True)
class Context:
    evaluate: Evaluate
    why_keep_padding: str = ""  # the reason that padding must not be removed, or empty if it may be
    generates: bool = False  # the graph is or ends in a decoder, which needs a key/value cache
    exact_at_padding: bool = True  # outputs keep their values at padded positions, and in rows that are all padding
    binary_inputs: frozenset[str] = frozenset()  # masks that a tokenizer makes, which hold only 0 and 1


@dataclass(frozen=True)
class Outcome:
    count: int
    candidates: int | None = None  # the number of places that looked like a match, if known
    reason: str = ""  # why some candidates were not rewritten
    keeps_padding: bool = False  # the rewrite would do more if the outputs at padded positions could change


@dataclass(frozen=True)
class Rewrite:
    """A graph transformation that preserves outputs."""

    id: str  # stable, for code to tell rewrites apart
    name: str  # shown to users, and free to change
    edit: Callable[[ir.Model, Context], Outcome]  # edits in place, and may leave nodes out of order or unused

    def apply(self, model: ir.Model, context: Context) -> Outcome:
        """Edit `model` in place, and leave its graph sorted and pruned."""
        outcome = self.edit(model, context)
        sort_and_prune(model)
        return outcome


def replace_nodes(
    model: ir.Model, nodes: Sequence[ir.Node], substitute: Callable[[Builder, Shapes, ir.Node], ir.Value | None]
) -> int:
    """Replace each node's first output with the value that `substitute` builds, if any. Return the number replaced.

    Nothing is replaced until every value is built, so `substitute` always sees the graph that `Shapes` describes.
    """
    if not nodes:
        return 0
    shapes, build = Shapes(model), Builder(model)
    results = [(node.outputs[0], result) for node in nodes if (result := substitute(build, shapes, node))]
    for old, new in results:
        replace(old, new)
    sort_and_prune(model)
    return len(results)
