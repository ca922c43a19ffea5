"""Where each tensor of a checkpoint lies, from the headers of its safetensors files."""

from __future__ import annotations

import json
from pathlib import Path

import onnx_ir as ir

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.stored import FileTensor

_FLOATS = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}
_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 100_000_000


def stored_floats(folder: Path) -> list[FileTensor]:
    return [tensor for path in sorted(folder.glob("model*.safetensors")) for tensor in _floats_in(path)]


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
