"""Normalize an image or a recording given by a caller or a data file. A bad value raises ValueError with the reason."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL.Image import Image

from onnxpress.runtime.media.audio import Recording, recording_of


def as_image(value: object, folder: Path) -> Path | Image | bytes | None:
    return value if isinstance(value, Image) else _as_file(value, folder, "an image", "images")


def as_audio(value: object, folder: Path) -> Path | Recording | bytes | None:
    if isinstance(value, Mapping) and "array" in value:  # as Hugging Face data sets decode them
        return recording_of(value["array"], value.get("sampling_rate"))
    if isinstance(value, np.ndarray):
        raise ValueError('has no sampling rate, as {"array": ..., "sampling_rate": 16000} has')
    return _as_file(value, folder, "a recording", "recordings")


def _as_file(value: object, folder: Path, one: str, many: str) -> Path | bytes | None:
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):  # as Hugging Face data sets store them
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value or None
    if is_missing(value):
        return None
    if isinstance(value, os.PathLike):
        return folder / os.fsdecode(value)
    if not isinstance(value, str):
        raise ValueError(f"is not {one} or the path of one")
    if value.lstrip().lower().startswith(("http://", "https://")):
        raise ValueError(f"is an address, and {many} are not downloaded")
    return folder / value.strip() if value.strip() else None


def is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"  # pandas, which need not be installed
