"""A checkpoint that transcribes frame by frame, such as wav2vec2."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from onnxpress.errors import OnnxpressError
from onnxpress.json_files import read_json
from onnxpress.samples.sample import Sample
from onnxpress.sources.checkpoints.assembly import Parts
from onnxpress.sources.checkpoints.heads import Named
from onnxpress.sources.checkpoints.loading import Loaded, load_model
from onnxpress.sources.checkpoints.speech import audio_preprocessor
from onnxpress.sources.config import class_names, write_config
from onnxpress.sources.hub import Checkpoint
from onnxpress.sources.preprocessors import load_processor
from onnxpress.sources.source import Source
from onnxpress.sources.tracing.runner import TorchRunner, quiet
from onnxpress.tasks.feeding.ctc import CtcFeeder
from onnxpress.tasks.feeding.recordings import noise
from onnxpress.tasks.frontend import Frontend, Runner
from onnxpress.tasks.task import Task

_TRACED_ROWS, _TRACED_SECONDS = 3, 0.53
_SAME_LOGITS = 1e-3  # as a share of the largest


def open_ctc(checkpoint: Checkpoint, task: Task) -> Source:
    class_names(checkpoint.request, task, {})  # refuses --labels before the download
    loaded = load_model(checkpoint, task)
    parts = _parts(loaded, allow_mask=True)
    if "attention_mask" not in parts.example or _ignores_padding(parts.frontend, loaded.running(parts.runner)):
        return parts.as_source(loaded)
    note = "Padding changes this model's answers despite its mask, so the graph has none and takes recordings singly."
    return _parts(loaded, allow_mask=False, notes=(note,)).as_source(loaded)


def _parts(loaded: Loaded, allow_mask: bool, notes: tuple[str, ...] = ()) -> Parts:
    checkpoint, task = loaded.checkpoint, loaded.task
    name, config = checkpoint.request.model, read_json(checkpoint.folder / "config.json")
    preprocessor = audio_preprocessor(checkpoint, allow_mask)
    if not (checkpoint.folder / "vocab.json").is_file():
        raise OnnxpressError(f"{name} has no vocab.json. Save it beside the model with `tokenizer.save_pretrained`.")
    theirs = load_processor(checkpoint, transformers.AutoTokenizer, "tokenizer")
    encoder, ours = preprocessor.encoder, _as_tokenizer_json(theirs)
    feeder = CtcFeeder(encoder, ours, config)
    if not _decode_alike(theirs, feeder):
        raise OnnxpressError(
            f"{name} spells its transcripts with {type(theirs).__name__}, which does more than merge repeats and "
            "drop blanks. Export it with another tool and give onnxpress the .onnx file."
        )

    def save_files(bundle: Path) -> None:
        write_config(bundle, config, ())
        preprocessor.save(bundle)
        theirs.save_pretrained(bundle)
        (bundle / "tokenizer.json").write_text(ours, encoding="utf-8")

    example = encoder.pad([encoder.encode(noise(_TRACED_SECONDS, encoder.rate))] * _TRACED_ROWS)
    runner = TorchRunner(Named(loaded.model, task.outputs), preprocessor.inputs, task.outputs)
    return Parts(Frontend(task, feeder), runner, example, save_files, notes)


def _as_tokenizer_json(tokenizer: Any) -> str:
    """Transformers.js reads this form too. No token is marked as special: a blank must last until repeats merge."""
    lower = getattr(tokenizer, "do_lower_case", False)

    def spelled(token: object) -> str:
        return str(token).lower() if lower else str(token)

    delimiter = spelled(getattr(tokenizer, "word_delimiter_token", None) or "|")
    vocabulary = {spelled(token): index for token, index in tokenizer.get_vocab().items()}
    result = Tokenizer(models.BPE(vocabulary, [], unk_token=spelled(tokenizer.unk_token)))
    result.normalizer = normalizers.Replace(" ", delimiter)
    result.decoder = decoders.CTC(spelled(tokenizer.pad_token), delimiter, cleanup=True)  # or no spaces are written
    return str(result.to_str())


def _decode_alike(tokenizer: Any, feeder: CtcFeeder) -> bool:
    random = np.random.default_rng(0)
    ids = random.permutation([*sorted(tokenizer.get_vocab().values()) * 2, *[tokenizer.pad_token_id or 0] * 16])
    frames = ids.repeat(random.integers(1, 3, len(ids))).tolist()
    with quiet():
        expected: str = tokenizer.decode(frames, clean_up_tokenization_spaces=False)
    return feeder.text(frames).split() == expected.split()


def _ignores_padding(frontend: Frontend, run: Runner) -> bool:
    """Whether a row of a batch, cut to its own frames, holds what the model gives for that recording alone."""
    samples = [Sample(audio=noise(seconds, 16_000)) for seconds in (0.413, 0.9)]
    cut = frontend.answers(run, samples)[0].values
    (alone,) = run(next(frontend.batches(samples[:1])).feed)["logits"]
    return cut.shape == alone.shape and bool(np.abs(cut - alone).max() <= _SAME_LOGITS * np.abs(alone).max())
