"""Hold an encoder and its decoder in one graph for rewriting and tuning, and split them into two files to write."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from onnxpress.graph.edit import Builder, is_used, replace, sort_and_prune
from onnxpress.graph.normalize import finish
from onnxpress.graph.ports import BATCH, LENGTH, find_input
from onnxpress.graph.writing import Draft, draft
from onnxpress.runtime.generation.ports import (
    DECODER_FILE,
    DECODER_IDS,
    ENCODER_FILE,
    ENCODER_MASK,
    ENCODER_OUTPUT,
    ENCODER_STATES,
)

# The decoder's axes have their own names, or rewrites would take their lengths from the encoder's inputs.
DECODER_BATCH, DECODER_LENGTH, ENCODER_LENGTH = "decoder_batch_size", "decoder_length", "encoder_sequence_length"
_PUBLIC_LENGTHS = {DECODER_BATCH: BATCH, DECODER_LENGTH: f"decoder_{LENGTH}"}


def side_by_side(encoder: ir.Model, decoder: ir.Model) -> ir.Model:
    """Move all of `decoder` into `encoder`'s graph, without connecting the two, and return `encoder`."""
    names, graph = Builder(encoder), decoder.graph
    nodes, inputs, outputs, weights = (
        list(graph),
        list(graph.inputs),
        list(graph.outputs),
        [*graph.initializers.values()],
    )
    for collection in (graph.inputs, graph.outputs, graph.initializers):
        collection.clear()
    graph.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = names.name(value.name or "")
    for value in weights:
        encoder.graph.register_initializer(value)
    encoder.graph.inputs.extend(inputs)
    encoder.graph.extend(nodes)
    encoder.graph.outputs.extend(outputs)
    encoder.opset_imports.update(decoder.opset_imports)
    return encoder


def has_two_parts(model: ir.Model) -> bool:
    return find_input(model, DECODER_IDS) is not None and find_input(model, ENCODER_STATES) is not None


def connect(model: ir.Model) -> None:
    """Let the decoder read the encoder's output, so that one call runs both."""
    if not has_two_parts(model):
        return
    output = next(value for value in model.graph.outputs if value.name == ENCODER_OUTPUT)
    for name, source in ((ENCODER_STATES, output), (ENCODER_MASK, find_input(model, "attention_mask"))):
        if (port := find_input(model, name)) is not None and source is not None:
            replace(port, source)
            model.graph.inputs.remove(port)
    sort_and_prune(model)


def apart(model: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Split a combined graph into its encoder and its decoder, each ready to write."""
    encoder, decoder = model.clone(), model.clone()
    for part in (encoder, decoder):
        part.graph.outputs[:] = [v for v in part.graph.outputs if (v.name == ENCODER_OUTPUT) == (part is encoder)]
        sort_and_prune(part)
        for value in [value for value in part.graph.inputs if not is_used(value)]:
            part.graph.inputs.remove(value)
    for value in (*decoder.graph.inputs, *decoder.graph.outputs):
        value.name = "input_ids" if value.name == DECODER_IDS else value.name
        lengths = value.shape or ()
        value.shape = ir.Shape([dim if isinstance(dim, int) else _PUBLIC_LENGTHS.get(str(dim), dim) for dim in lengths])
    for part in (encoder, decoder):
        finish(part)
    return encoder, decoder


def drafts(model: ir.Model, path: Path, max_file_bytes: int | None = None) -> list[Draft]:
    """Lay out `model` for `path`. An encoder-decoder gives two drafts, decoder first, with `path`'s suffix."""
    if not has_two_parts(model):
        return [draft(model, path, None, max_file_bytes)]
    encoder, decoder = apart(model)
    suffix = path.name.removeprefix("model")
    named = ((decoder, DECODER_FILE), (encoder, ENCODER_FILE))
    return [draft(part, path.with_name(stem + suffix), None, max_file_bytes) for part, stem in named]
