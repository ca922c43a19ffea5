"""Run a large batch through the whole graph in micro-batches, so that its activations stay in the CPU cache."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.control_flow import in_slices
from onnxpress.graph.edit import ATTENTION, Builder, is_used, kind, optional, stored_tensor
from onnxpress.graph.ports import find_input
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import KEY, REAL, attention_at

# Tokens per micro-batch: enough for matmuls to run at full speed, and few enough for activations to take a few MB.
_TOKENS = 256
# The loop adds 0.1 ms to a call. In a model with fewer matmul weights, that would noticeably slow one short text.
_MANY_WEIGHTS = 25_000_000
# Inside a loop, ONNX Runtime does not give float convolutions their fast layout. A patch embedding is below this share.
_MOST_IN_CONVOLUTIONS = 0.1


def tokens_in_a_row(model: ir.Model, shapes: Shapes, matmul_weights: int) -> int | ir.Value | None:
    """Before lowering, find a row's fixed token count, or else the mask. Return None if micro-batches would not pay."""
    attentions = [node for node in model.graph if kind(node) == ATTENTION]
    batches = {(shapes.of(value) or (0,))[0] for value in (*model.graph.inputs, *model.graph.outputs)}
    if not attentions or len(batches) > 1 or isinstance(batches.pop(), int):
        return None
    kernels = (stored_tensor(node.inputs[1]) for node in model.graph if kind(node) == "Conv")
    if sum(kernel.size for kernel in kernels if kernel is not None) > _MOST_IN_CONVOLUTIONS * matmul_weights:
        return None
    if optional(attentions[0], REAL) is not None:
        layers = [attention_at(node) for node in attentions]
        pays = matmul_weights >= _MANY_WEIGHTS or any(layer.scales for layer in layers)
        shares_prefixes = any(layer.sharing for layer in layers)  # each micro-batch would recompute them
        return find_input(model, "attention_mask") if pays and not shares_prefixes else None
    lengths = [(shapes.of(node.inputs[KEY]) or (0, 0))[1] for node in attentions]
    return max((length for length in lengths if isinstance(length, int)), default=_TOKENS) or _TOKENS


def run_in_micro_batches(model: ir.Model, tokens: int | ir.Value) -> None:
    """Wrap the graph in a Loop over micro-batches. The caller guarantees that no row of a batch affects another."""
    build, graph = Builder(model), model.graph
    nodes, outputs = list(graph), list(graph.outputs)
    readers = {value: value.uses() for value in graph.inputs if is_used(value)}
    graph.outputs.clear()
    graph.remove(nodes)
    rows = max(_TOKENS // tokens, 1) if isinstance(tokens, int) else _micro_batch_rows(build, tokens)

    def one_micro_batch(body: Builder, inputs: list[ir.Value]) -> list[ir.Value]:
        for uses, value in zip(readers.values(), inputs, strict=True):
            for node, index in uses:
                node.replace_input_with(index, value)
        body.graph.extend(nodes)
        return outputs

    for inner, whole in zip(outputs, in_slices(build, list(readers), 0, rows, one_micro_batch), strict=True):
        name, inner.name = inner.name, build.name(f"{inner.name}.piece")
        whole.name, whole.type, whole.shape, whole.doc_string = name, inner.type, inner.shape, inner.doc_string
        inner.shape = None
        graph.outputs.append(whole)


def _micro_batch_rows(build: Builder, mask: ir.Value) -> ir.Value:
    """Compute the rows per micro-batch, so that each holds about `_TOKENS` non-padding tokens or fewer."""
    tokens = build.op("ReduceSum", build.cast(mask, ir.DataType.INT64), keepdims=0)
    extra_batches = build.op("Div", tokens, _TOKENS)
    last_row = build.op("Max", build.op("Sub", build.size(mask, 0), 1), 0)
    # The result is never 0, even for an empty batch, because older runtimes crash on division by zero.
    return build.op("Add", build.op("Div", last_row, build.op("Add", extra_batches, 1)), 1)
