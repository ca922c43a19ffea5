"""A checkpoint that generates, with or without an encoder, as a source."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.decoder_ports import DECODER_IDS, ENCODER_MASK, ENCODER_OUTPUT, ENCODER_STATES
from onnxpress.graph.parts import DECODER_BATCH, DECODER_LENGTH, ENCODER_LENGTH, side_by_side
from onnxpress.graph.ports import InputSpec
from onnxpress.json_files import read_json, write_json
from onnxpress.samples.sample import Kind
from onnxpress.sources.checkpoints.loading import Loaded, load_model
from onnxpress.sources.checkpoints.pretrained import text_inputs, traced_example
from onnxpress.sources.checkpoints.prompts import as_chat
from onnxpress.sources.checkpoints.speech import audio_preprocessor
from onnxpress.sources.checkpoints.torch_generator import TorchGenerator, TracedDecoder, TracedEncoder
from onnxpress.sources.config import class_names, write_config
from onnxpress.sources.export import Export
from onnxpress.sources.hub import Checkpoint
from onnxpress.sources.preprocessors import load_tokenizer, text_preprocessor
from onnxpress.sources.source import Source
from onnxpress.sources.tracing.runner import TorchRunner
from onnxpress.tasks.encoding.prompt import TEXT
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.generation.feeders import generating_feeder
from onnxpress.tasks.task import Task

_SHORTENED = "Past {:,} tokens this model changes its position angles, which a cache cannot follow. `run` stops there."


def open_generative(checkpoint: Checkpoint, task: Task) -> Source:
    config = read_json(checkpoint.folder / "config.json")
    class_names(checkpoint.request, task, config)
    loaded = load_model(checkpoint, task)
    model, preprocessor = loaded.model, text_preprocessor(checkpoint, loaded.model, task)
    assert isinstance(preprocessor.encoder, TextEncoder)
    audio = audio_preprocessor(checkpoint, allow_mask=False) if task.kind is Kind.AUDIO else None
    inputs = audio.inputs if audio else text_inputs(model)[:2]
    rules = json.loads(model.generation_config.to_json_string())
    if isinstance(language := rules.get("language"), str):  # it may be spelled out, as "german"
        rules["language"] = TO_LANGUAGE_CODE.get(language.lower(), language)
    chat, notes = _chat_prompt(loaded)
    if length := _angles_change_at(model.config):
        notes += (_SHORTENED.format(length),)
    text = _text_encoder(model.config, preprocessor.encoder, chat)
    feeder = generating_feeder(task, text, rules, audio.encoder if audio else None)

    encoder = TorchRunner(TracedEncoder(model), inputs, [ENCODER_OUTPUT]) if model.config.is_encoder_decoder else None
    decoder = TorchRunner(TracedDecoder(model), _decoder_inputs(loaded, encoder) if encoder else inputs, ["logits"])
    for part in filter(None, (encoder, decoder)):
        loaded.refuse_untrained(part, traced_example(part))

    def export() -> Export:
        graph = loaded.export(decoder, traced_example(decoder)).graph
        return Export(side_by_side(loaded.export(encoder, traced_example(encoder)).graph, graph) if encoder else graph)

    def save_files(bundle: Path) -> None:
        write_config(bundle, config, ())
        write_json(bundle / "generation_config.json", rules)
        preprocessor.save(bundle)
        if audio is not None:
            audio.save(bundle)

    return Source(
        checkpoint.name,
        checkpoint.revision,
        Frontend(task, feeder),
        inputs,
        task.outputs,
        sum(int(parameter.nbytes) for parameter in model.parameters()),
        TorchGenerator(loaded),
        export,
        save_files,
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


def _text_encoder(config: Any, plain: TextEncoder, chat: str | None) -> TextEncoder:
    settings = plain.settings
    if config.is_encoder_decoder:
        most = min(settings.max_length, getattr(config, "max_target_positions", settings.max_length))
        return TextEncoder(plain.tokenizer.to_str(), dataclasses.replace(settings, max_length=most))
    most = min(settings.max_length, _angles_change_at(config) or settings.max_length)
    return TextEncoder(
        plain.tokenizer.to_str(), dataclasses.replace(settings, max_length=most, pad_left=True, chat_prompt=chat)
    )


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
