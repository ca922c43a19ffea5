"""A checkpoint with a tower for texts and one for images, such as CLIP. How it pads and scores is found by trial."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer

from onnxpress.errors import OnnxpressError
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.json_files import read_json
from onnxpress.samples.built_in import built_in_candidates, built_in_samples
from onnxpress.samples.sample import Kind
from onnxpress.sources.checkpoints.assembly import Parts
from onnxpress.sources.checkpoints.heads import Named
from onnxpress.sources.checkpoints.loading import load_model
from onnxpress.sources.config import write_config
from onnxpress.sources.hub import Checkpoint
from onnxpress.sources.preprocessors import image_preprocessor, load_processor
from onnxpress.sources.source import Source
from onnxpress.sources.tracing.runner import TorchRunner
from onnxpress.tasks.encoding.image import ImageEncoder
from onnxpress.tasks.encoding.text import TextSettings
from onnxpress.tasks.feeding.towers import TowersFeeder, checked_candidates
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.task import Task, Tensors

_IMAGES = "image_batch_size"
_PROBES = ("a dog", "two old boats in a harbour", "snow")
_TRACED_IMAGES = 2  # not the number of texts
_SAME_EMBEDDING = 1e-4  # in each element of a unit vector
_LEAST_OFFSET = 0.05


def open_towers(checkpoint: Checkpoint, task: Task) -> Source:
    request, config = checkpoint.request, read_json(checkpoint.folder / "config.json")
    labels = built_in_candidates("default") if request.labels is None else checked_candidates(request.labels, fewest=2)
    loaded = load_model(checkpoint, task)
    model, images, tokenizer = loaded.model, image_preprocessor(checkpoint), _tokenizer(checkpoint)
    settings, text_config = _text_settings(tokenizer, model), model.config.get_text_config()

    def feeder(fixed_length: bool) -> TowersFeeder:
        assert isinstance(images.encoder, ImageEncoder)
        return TowersFeeder(_tokenizer_json(tokenizer, settings, fixed_length), settings, images.encoder, labels)

    def runner(length: int | str) -> TorchRunner:
        inputs = [InputSpec("input_ids", np.dtype(np.int64), (BATCH, length), text_config.vocab_size)]
        if "attention_mask" in tokenizer.model_input_names:
            inputs.append(InputSpec("attention_mask", np.dtype(np.int64), (BATCH, length)))
        inputs.append(InputSpec("pixel_values", np.dtype(np.float32), (_IMAGES, *images.image_shape)))
        return TorchRunner(Named(model, task.outputs), inputs, task.outputs)

    short, full = (loaded.running(runner(LENGTH))(_probe(feeder(fixed), 1)) for fixed in (False, True))
    reads_padding = bool(np.abs(short["text_embeds"] - full["text_embeds"]).max() > _SAME_EMBEDDING)
    independent = _has_offset(full)
    if independent:
        config = {**config, "problem_type": "multi_label_classification"}

    def save_files(bundle: Path) -> None:
        write_config(bundle, config, labels)
        images.save(bundle)
        tokenizer.model_max_length = settings.max_length
        tokenizer.save_pretrained(bundle)
        (bundle / "tokenizer.json").write_text(_tokenizer_json(tokenizer, settings, reads_padding), encoding="utf-8")

    chosen = feeder(reads_padding)
    traced = runner(settings.max_length if reads_padding else LENGTH)
    frontend = Frontend(task, chosen, labels, independent)
    return Parts(frontend, traced, _probe(chosen, _TRACED_IMAGES), save_files, images.notes).as_source(loaded)


def _tokenizer(checkpoint: Checkpoint) -> Any:
    """From tokenizer.json itself, if the model's own class of tokenizer cannot give one."""
    has_json = (checkpoint.folder / "tokenizer.json").is_file()
    if has_json or any(checkpoint.folder.glob("vocab.*")):
        try:
            tokenizer = load_processor(checkpoint, transformers.AutoTokenizer, "tokenizer")
        except OnnxpressError:  # its class may need a library that is not installed
            if not has_json:
                raise
        else:
            if hasattr(tokenizer, "backend_tokenizer"):
                return tokenizer
    if not has_json:
        raise OnnxpressError(f"{checkpoint.request.model} has no tokenizer.json. Save one beside the model.")
    return load_processor(checkpoint, transformers.TokenizersBackend, "tokenizer")


def _text_settings(tokenizer: Any, model: Any) -> TextSettings:
    config = model.config.get_text_config()
    pad_id = next((id for id in (tokenizer.pad_token_id, config.pad_token_id) if id is not None), 0)
    length = int(min(tokenizer.model_max_length, config.max_position_embeddings))
    return TextSettings(length, pad_id, tokenizer.padding_side == "left")


def _tokenizer_json(tokenizer: Any, settings: TextSettings, fixed_length: bool) -> str:
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    if fixed_length:
        side, token = tokenizer.padding_side, copy.id_to_token(settings.pad_id)
        copy.enable_padding(direction=side, pad_id=settings.pad_id, pad_token=token, length=settings.max_length)
    return str(copy.to_str())


def _probe(feeder: TowersFeeder, images: int) -> Tensors:
    photos = [dataclasses.replace(photo, candidates=_PROBES) for photo in built_in_samples(Kind.IMAGE).samples[:images]]
    return next(feeder.batches(photos, images)).feed


def _has_offset(outputs: Tensors) -> bool:
    """Logits are a line in the cosines. A softmax cannot see that line's offset, so only a sigmoid trains one."""
    cosines = (outputs["image_embeds"] @ outputs["text_embeds"].T).ravel().astype(np.float64)
    if not np.isfinite(cosines).all():  # weights are missing, which is reported next
        return False
    _, offset = np.polyfit(cosines, outputs["logits_per_image"].ravel(), 1)
    return bool(abs(offset) > _LEAST_OFFSET)
