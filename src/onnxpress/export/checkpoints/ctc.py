"""Export a CTC speech recognizer, such as wav2vec2, which predicts a token for each frame."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from onnxpress.errors import OnnxpressError, quiet
from onnxpress.export.checkpoints import speech
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import load_processor
from onnxpress.runtime.processors.processor import Task


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    name = checkpoint.options.model
    if not (checkpoint.folder / "vocab.json").is_file():
        raise OnnxpressError(f"{name} has no vocab.json. Save it beside the model with `tokenizer.save_pretrained`.")
    tokenizer = load_processor(checkpoint, transformers.AutoTokenizer, "tokenizer")
    as_json = _as_tokenizer_json(tokenizer)

    def save_tokenizer(bundle: Path) -> None:
        tokenizer.save_pretrained(bundle)
        (bundle / "tokenizer.json").write_text(as_json, encoding="utf-8")

    if not _decode_alike(tokenizer, Tokenizer.from_str(as_json)):
        raise OnnxpressError(
            f"{name} spells its transcripts with {type(tokenizer).__name__}, which does more than merge repeats and "
            "drop blanks. Export it with another tool and give onnxpress the .onnx file."
        )
    return speech.parts(checkpoint, task, save_tokenizer)


def _as_tokenizer_json(tokenizer: Any) -> str:
    """Build a tokenizer.json for CTC decoding. No token is special, since blanks must stay until repeats are merged."""
    lower = getattr(tokenizer, "do_lower_case", False)

    def spelled(token: object) -> str:
        return str(token).lower() if lower else str(token)

    delimiter = spelled(getattr(tokenizer, "word_delimiter_token", None) or "|")
    vocabulary = {spelled(token): index for token, index in tokenizer.get_vocab().items()}
    result = Tokenizer(models.BPE(vocabulary, [], unk_token=spelled(tokenizer.unk_token)))
    result.normalizer = normalizers.Replace(" ", delimiter)
    result.decoder = decoders.CTC(spelled(tokenizer.pad_token), delimiter, cleanup=True)  # or no spaces are written
    return str(result.to_str())


def _decode_alike(tokenizer: Any, ours: Tokenizer) -> bool:
    random = np.random.default_rng(0)
    ids = random.permutation([*sorted(tokenizer.get_vocab().values()) * 2, *[tokenizer.pad_token_id or 0] * 16])
    frames = ids.repeat(random.integers(1, 3, len(ids))).tolist()
    with quiet():
        expected: str = tokenizer.decode(frames, clean_up_tokenization_spaces=False)
    return bool(ours.decode(frames, skip_special_tokens=False).split() == expected.split())
