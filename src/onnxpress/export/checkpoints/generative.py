"""A checkpoint that generates, with or without an encoder, as a source."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.checkpoints.encoders import text_inputs, traced_example
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.checkpoints.prompts import as_chat
from onnxpress.export.checkpoints.speech import audio_preprocessor
from onnxpress.export.checkpoints.torch_generator import TorchGenerator, TracedDecoder, TracedEncoder
from onnxpress.export.folder import class_names, write_folder
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import load_tokenizer, text_preprocessor
from onnxpress.export.source import Export, Source
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.parts import DECODER_BATCH, DECODER_LENGTH, ENCODER_LENGTH, side_by_side
from onnxpress.graph.ports import InputSpec
from onnxpress.json_files import write_json
from onnxpress.runtime.generation.ports import DECODER_IDS, ENCODER_MASK, ENCODER_OUTPUT, ENCODER_STATES
from onnxpress.runtime.processors.prompt import TEXT
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks.task import Task

_SHORTENED = "Past {:,} tokens this model changes its position angles, which a cache cannot follow. `run` stops there."


def export(checkpoint: Checkpoint, task: Task, folder: Path) -> Source:
    class_names(checkpoint.options, task, checkpoint.config)
    loaded = load_model(checkpoint, task)
    model, files = loaded.model, text_preprocessor(checkpoint, loaded.model, task)
    assert files.text is not None
    audio = audio_preprocessor(checkpoint, allow_mask=False) if task.kind is Kind.AUDIO else None
    inputs = list(audio.inputs) if audio else text_inputs(model)[:2]
    rules = json.loads(model.generation_config.to_json_string())
    if isinstance(language := rules.get("language"), str):  # it may be spelled out, as "german"
        rules["language"] = TO_LANGUAGE_CODE.get(language.lower(), language)
    chat, notes = _chat_prompt(loaded)
    if length := _angles_change_at(model.config):
        notes += (_SHORTENED.format(length),)
    files = dataclasses.replace(files, text=_text_settings(model.config, files.text, chat))
    files = files.and_then(lambda bundle: write_json(bundle / "generation_config.json", rules))
    config = {**checkpoint.config, **({"is_encoder_decoder": True} if model.config.is_encoder_decoder else {})}
    processor = write_folder(folder, task, config, (), files.and_then(audio.save) if audio else files, inputs)

    encoder = TorchRunner(TracedEncoder(model), inputs, [ENCODER_OUTPUT]) if model.config.is_encoder_decoder else None
    decoder = TorchRunner(TracedDecoder(model), _decoder_inputs(loaded, encoder) if encoder else inputs, ["logits"])
    for part in filter(None, (encoder, decoder)):
        loaded.refuse_untrained(part, traced_example(part))

    def trace() -> Export:
        graph = loaded.export(decoder, traced_example(decoder)).graph
        return Export(side_by_side(loaded.export(encoder, traced_example(encoder)).graph, graph) if encoder else graph)

    return Source(
        checkpoint.name,
        checkpoint.revision,
        processor,
        inputs,
        task.outputs,
        sum(int(parameter.nbytes) for parameter in model.parameters()),
        TorchGenerator(loaded),
        trace,
        notes,
        streamed=loaded.streamed is not None,
        licence=checkpoint.licence,
    )


def _chat_prompt(loaded: Loaded) -> tuple[str | None, tuple[str, ...]]:
    """What the chat template makes of one message, if there is one; or a note on why it made nothing."""
    if loaded.model.config.is_encoder_decoder or not (tokenizer := load_tokenizer(loaded.checkpoint)).chat_template:
        return None, ()
    try:
        return as_chat((("user", TEXT),), tokenizer), ()
    except OnnxpressError as error:
        return None, (f"The chat template fails ({first_line(error.__cause__ or error)}), so `run` has no --chat.",)


def _text_settings(config: Any, plain: TextSettings, chat: str | None) -> TextSettings:
    if config.is_encoder_decoder:
        return dataclasses.replace(
            plain, max_length=min(plain.max_length, getattr(config, "max_target_positions", plain.max_length))
        )
    most = min(plain.max_length, _angles_change_at(config) or plain.max_length)
    return dataclasses.replace(plain, max_length=most, pad_left=True, chat_prompt=chat)


def _angles_change_at(config: Any) -> int | None:
    """Past this length the model turns all its tokens by other angles, so the keys in a cache are wrong."""
    rope = getattr(config, "rope_parameters", None) or {}
    length: int | None = rope.get("original_max_position_embeddings")
    return length if rope.get("rope_type") == "longrope" else None


def _decoder_inputs(loaded: Loaded, encoder: TorchRunner) -> list[InputSpec]:
    first_row = {name: array[:1] for name, array in traced_example(encoder).items()}
    width = loaded.running(encoder)(first_row)[ENCODER_OUTPUT].shape[-1]
    inputs = [
        InputSpec(DECODER_IDS, np.dtype(np.int64), (DECODER_BATCH, DECODER_LENGTH)),
        InputSpec(ENCODER_STATES, np.dtype(np.float32), (DECODER_BATCH, ENCODER_LENGTH, width)),
    ]
    if "attention_mask" in first_row:
        inputs.append(InputSpec(ENCODER_MASK, np.dtype(np.int64), (DECODER_BATCH, ENCODER_LENGTH)))
    return inputs
