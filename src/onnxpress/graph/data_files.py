"""The names of a model's data files, as Transformers.js spells them: NAME.onnx_data, NAME.onnx_data_1, ..."""

from __future__ import annotations

import re
from pathlib import Path


def data_path(model: Path, number: int) -> Path:
    return model.with_name(f"{model.name}_data{f'_{number}' if number else ''}")


def data_files(model: Path) -> list[Path]:
    """The files beside `model` that have such a name, in order, whoever wrote them."""
    pattern = re.compile(re.escape(model.name) + r"_data(_[1-9]\d*)?")
    beside = model.parent.iterdir() if model.parent.is_dir() else ()
    found = (file for file in beside if pattern.fullmatch(file.name) and file.is_file())
    return sorted(found, key=lambda file: (len(file.name), file.name))
