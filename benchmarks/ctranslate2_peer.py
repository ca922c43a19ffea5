"""What a user gets from CTranslate2: its int8 encoder, for BERT's family. It has no task heads, so none is timed."""

from __future__ import annotations

from pathlib import Path

import ctranslate2
import torch

from onnxpress.runtime.tensors import Tensors


def ctranslate2_folder(model: str, module: torch.nn.Module, folder: Path) -> Path | None:
    if module.config.model_type not in ("bert", "distilbert", "roberta", "xlm-roberta"):
        return None
    if not (converted := folder / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(converted), quantization="int8")
    return converted


class CTranslate2Session:
    def __init__(self, folder: Path, threads: int) -> None:
        self._encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=threads)

    def __call__(self, feed: Tensors) -> Tensors:
        rows = [ids[mask == 1].tolist() for ids, mask in zip(feed["input_ids"], feed["attention_mask"], strict=True)]
        return {"last_hidden_state": self._encoder.forward_batch(rows).last_hidden_state}
