"""Find the file and offset of each tensor of a checkpoint, from the headers of its safetensors files."""

from __future__ import annotations

import json
from pathlib import Path

import onnx_ir as ir

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.stored import FileTensor
from onnxpress.json_files import read_settings

_FLOATS = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}
_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 100_000_000


def stored_floats(folder: Path) -> list[FileTensor]:
    paths = [folder / name for name in weight_files(folder) if (folder / name).is_file()]
    return [tensor for path in paths for tensor in _floats_in(path)]


def weight_files(folder: Path, whole: str = "model.safetensors") -> list[str]:
    """Return the names of the weight files that Transformers would read. They need not be downloaded yet."""
    whole = read_settings(folder / "config.json").get("transformers_weights", whole).removesuffix(".index.json")
    shards = {} if (folder / whole).is_file() else read_settings(folder / f"{whole}.index.json").get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) and shards else [whole]
    if outside := [name for name in names if ".." in Path(name).parts or Path(name).is_absolute()]:
        raise OnnxpressError(f"The model names the weights {outside[0]}, which are outside its folder.")
    return names


def _floats_in(path: Path) -> list[FileTensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        return [
            FileTensor(path, _LENGTH_BYTES + length + entry["data_offsets"][0], _FLOATS[entry["dtype"]], entry["shape"])
            for name, entry in header.items()
            if name != "__metadata__" and entry["dtype"] in _FLOATS
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OnnxpressError(f"{path} is damaged ({first_line(error)}). Fetch or save the model again.") from error
