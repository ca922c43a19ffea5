"""Export a generative model, either decoder-only or encoder-decoder."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.loading import Loaded, Network, load_model, traced_example
from onnxpress.export.checkpoints.speech import audio_preprocessor
from onnxpress.export.checkpoints.torch_generator import TorchGenerator, TracedDecoder, TracedEncoder
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.generation import generation_library
from onnxpress.export.preprocessors import image_preprocessor, load_tokenizer, text_preprocessor, with_chat_template
from onnxpress.export.source import Export
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.parts import DECODER_BATCH, DECODER_LENGTH, ENCODER_LENGTH, side_by_side
from onnxpress.graph.ports import InputSpec
from onnxpress.json_files import write_json
from onnxpress.runtime.generation.ports import DECODER_IDS, ENCODER_MASK, ENCODER_OUTPUT, ENCODER_STATES
from onnxpress.runtime.generation.rules import with_language
from onnxpress.runtime.processors.chat import ChatTemplate
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.sample import Kind

_SHORTENED = "Past {:,} tokens this model changes its position angles, which a cache cannot follow. `run` stops there."
# Generation settings that are not supported, each with the value that turns it off.
_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}  # these matter only when sampling
_UNSUPPORTED = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "constraints": None,
    "max_time": None,
    "token_healing": False,
}


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    loaded = load_model(checkpoint, task)
    model, sees = loaded.model, task.kind is Kind.IMAGE
    if sees and not model.config.is_encoder_decoder:
        raise OnnxpressError(f"{task.name} needs an encoder and a decoder, as a VisionEncoderDecoderModel has.")
    files = text_preprocessor(checkpoint, model.decoder if sees else model, task)
    assert files.text is not None
    media = image_preprocessor(checkpoint) if sees else None
    media = audio_preprocessor(checkpoint, allow_mask=False) if task.kind is Kind.AUDIO else media
    inputs = media.inputs if media else files.inputs[:2]
    rules = _decoding_rules(loaded)
    text, notes = _with_working_template(loaded, _text_settings(model.config, files.text))
    if length := _long_rope_length(model.config):
        notes += (_SHORTENED.format(length),)
    answers = AnswerSettings(languages=TO_LANGUAGE_CODE if rules.get("lang_to_id") else {})
    files = dataclasses.replace(files, text=text, answers=answers, notes=notes)
    files = files.and_then(lambda bundle: write_json(bundle / "generation_config.json", rules))
    files = files.and_then(media.save).noting(*media.notes) if media else files

    encoder = TorchRunner(TracedEncoder(model), inputs, [ENCODER_OUTPUT]) if model.config.is_encoder_decoder else None
    decoder = TorchRunner(TracedDecoder(model), _decoder_inputs(loaded, encoder) if encoder else inputs, ["logits"])
    for part in filter(None, (encoder, decoder)):
        loaded.refuse_untrained(part, traced_example(part))

    def trace() -> Export:
        graph = loaded.export(decoder, traced_example(decoder)).graph
        return Export(side_by_side(loaded.export(encoder, traced_example(encoder)).graph, graph) if encoder else graph)

    network = Network(inputs, sum(int(item.nbytes) for item in model.parameters()), TorchGenerator(loaded), trace)
    config = {"is_encoder_decoder": True} if encoder else {}
    return Parts(loaded, network, files, lambda saved, _: generation_library(saved), config=config)


def _decoding_rules(loaded: Loaded) -> dict[str, Any]:
    """Return generation_config.json, with the settings that `generate` would take from elsewhere filled in."""
    rules, options = json.loads(loaded.model.generation_config.to_json_string()), loaded.checkpoint.options
    refused = _UNSUPPORTED | (_FILTERS if rules.get("do_sample") else {})
    if unsupported := [name for name, idle in refused.items() if rules.get(name) not in (idle, None)]:
        raise OnnxpressError(
            f"The model's generation_config.json sets {unsupported[0]}, which changes its text and is not supported. "
            "To build it all the same, remove that from a copy of the model's folder."
        )
    if loaded.task.kind is not Kind.AUDIO:
        return dict(rules)
    if options.language is not None:
        rules = with_language(rules, options.language, TO_LANGUAGE_CODE)
    elif isinstance(language := rules.get("language"), str):  # it may be spelled out, as "german"
        rules["language"] = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    forced = rules.get("forced_decoder_ids") or getattr(loaded.model.config, "forced_decoder_ids", None)
    if rules.get("language") or rules.get("task"):
        forced = None
    elif not forced and rules.get("lang_to_id"):  # the language is detected, and no task is named
        forced = [[1, None]]
    return {**rules, "forced_decoder_ids": forced}


def _with_working_template(loaded: Loaded, text: TextSettings) -> tuple[TextSettings, tuple[str, ...]]:
    """Add the model's chat template to `text`. If the template fails to render, return a note in its place."""
    asking = dataclasses.replace(text, chat_variables={"add_generation_prompt": True})
    chatting = with_chat_template(asking, load_tokenizer(loaded.checkpoint))
    if loaded.model.config.is_encoder_decoder or chatting.chat_template is None:
        return text, ()
    try:
        ChatTemplate(chatting.chat_template, chatting.chat_variables).render([{"role": "user", "content": "Hello."}])
    except OnnxpressError as error:
        return text, (f"{error} So `run` has no --chat.",)
    return chatting, ()


def _text_settings(config: Any, plain: TextSettings) -> TextSettings:
    if config.is_encoder_decoder:
        return dataclasses.replace(
            plain, max_length=min(plain.max_length, getattr(config, "max_target_positions", plain.max_length))
        )
    most = min(plain.max_length, _long_rope_length(config) or plain.max_length)
    return dataclasses.replace(plain, max_length=most, pad_left=True)


def _long_rope_length(config: Any) -> int | None:
    """The length at which LongRoPE switches to its long scaling factors, which makes the cached keys wrong."""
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
