"""Identify the format of a data path, with advice for the files that people pass by mistake."""

from __future__ import annotations

import enum
from pathlib import Path

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import has_audio_suffix
from onnxpress.runtime.media.images import has_image_suffix
from onnxpress.runtime.sample import Kind


class Format(enum.Enum):
    JSON = enum.auto()
    TABLE = enum.auto()
    PLAIN = enum.auto()
    PARQUET = enum.auto()
    NPZ = enum.auto()
    IMAGE = enum.auto()
    AUDIO = enum.auto()
    FOLDER = enum.auto()


_BY_SUFFIX = {
    ".jsonl": Format.JSON,
    ".ndjson": Format.JSON,
    ".json": Format.JSON,
    ".csv": Format.TABLE,
    ".tsv": Format.TABLE,
    ".tab": Format.TABLE,
    ".txt": Format.PLAIN,
    ".parquet": Format.PARQUET,
    ".pq": Format.PARQUET,
    ".npz": Format.NPZ,
}
_MEDIA = {Format.FOLDER: "a folder", Format.IMAGE: "an image", Format.AUDIO: "a recording"}
# Each entry has the name of the model's inputs, the formats in `_MEDIA` that hold them, and what to advise.
_TEXT = ("text", (), "a JSON Lines, CSV or text file")
_TAKEN = {
    Kind.IMAGE: ("images", (Format.FOLDER, Format.IMAGE), "a folder of images"),
    Kind.AUDIO: ("recordings", (Format.FOLDER, Format.AUDIO), "a folder of recordings"),
}
_SPREADSHEET = "is a spreadsheet, such as Excel saves. Save it as CSV UTF-8."
_COMPRESSED = "is compressed. Unpack it first."
_ZIP = b"PK\x03\x04"
_ADVICE_BY_START = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.",
    b"\xd0\xcf\x11\xe0": _SPREADSHEET,
    b"\x1f\x8b": _COMPRESSED,
    b"\x28\xb5\x2f\xfd": _COMPRESSED,
    b"\xfd7zXZ": _COMPRESSED,
    b"\x93NUMPY": "holds one array with no name. Save it with numpy.savez(path, INPUT_NAME=array).",
    b"{\\rtf": "is rich text. Save it as plain text.",
    b"<!DOCTYPE html": "is a web page, not the data. Download the raw file.",
}


def format_of(path: Path, kind: Kind) -> Format:
    if not path.exists():
        raise OnnxpressError(f"The data {str(path)[:300]} does not exist. Give the path of a local file or folder.")
    found = Format.FOLDER if path.is_dir() else _file_format(path)
    if kind is Kind.FEED and found is not Format.NPZ:
        raise OnnxpressError(
            f"This model takes arrays, and {path} is not an .npz file. "
            "Save them with numpy.savez(path, INPUT_NAME=array), with the batch as the first axis."
        )
    taken, media, wanted = _TAKEN.get(kind, _TEXT)
    if kind is not Kind.FEED and found is Format.NPZ:
        raise OnnxpressError(f"{path} holds arrays, which this task does not take. Pass {wanted}.")
    if found in _MEDIA and found not in media:
        raise OnnxpressError(f"{path} is {_MEDIA[found]}, but this model takes {taken}. Pass {wanted}.")
    return found


def _file_format(path: Path) -> Format:
    if not path.is_file():
        raise OnnxpressError(f"{path} is a pipe or a device. Save the data to a file first.")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise OnnxpressError(f"{path} is empty. Give a file with at least one sample.")
    for signature, advice in _ADVICE_BY_START.items():
        if start.startswith(signature):
            raise OnnxpressError(f"{path} {advice}")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"):
        raise OnnxpressError(f"{path} {_SPREADSHEET}")
    if start.startswith(_ZIP) and suffix != ".npz":
        raise OnnxpressError(f"{path} is a ZIP archive or an Excel workbook. Unpack it, or save it as CSV UTF-8.")
    if has_image_suffix(path):
        return Format.IMAGE
    if has_audio_suffix(path):
        return Format.AUDIO
    if suffix not in _BY_SUFFIX:
        raise OnnxpressError(f"The name of {path} does not tell its format. End it in one of: {', '.join(_BY_SUFFIX)}.")
    return _BY_SUFFIX[suffix]
