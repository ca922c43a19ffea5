"""Find and name a model's external data files. A model may not point outside its own folder."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath

from onnxpress.errors import OnnxpressError

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise OnnxpressError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def data_file(model: Path, location: str) -> Path:
    """Resolve the external data `location` of the model file `model`. Raise if it is missing or unsafe."""
    # A model that is itself a link may keep its data beside the link or beside the real file.
    folders = list(dict.fromkeys([model.absolute().parent.resolve(), model.resolve().parent]))
    if not location or "\0" in location:
        raise OnnxpressError(f"{model} has external weights but names no file for them. Export it again.")
    # Models exported on Windows use backslashes as path separators.
    spellings = (location, PureWindowsPath(location).as_posix())
    named = [folder / spelling for folder in folders for spelling in spellings]
    # Before Python 3.13, Path.resolve raises on a loop of links.
    path = Path(os.path.realpath(next((path for path in named if path.exists()), named[0])))
    if not any(path.is_relative_to(folder) for folder in folders) and not _in_hub_cache(folders[0], location, path):
        raise OnnxpressError(
            f"{model} keeps weights in {location}, which leads outside its folder. "
            "For safety that is not followed: copy the data next to the model, under a plain relative name."
        )
    if not path.is_file():
        raise OnnxpressError(f"{model} keeps weights in {location}, which is missing. Put that file next to the model.")
    refuse_lfs_pointer(path)
    return path


def _in_hub_cache(folder: Path, location: str, path: Path) -> bool:
    """Whether `path` is a blob of the Hugging Face cache, whose snapshots link to per-repository or shared blobs."""
    if ".." in Path(location).parts or Path(location).is_absolute():
        return False
    for parent in folder.parents:
        if parent.name == "snapshots" and "--" in parent.parent.name:
            stores = (parent.parent / "blobs", parent.parent.parent / "blobs")
            return any(path.is_relative_to(store) for store in stores)
    return False


def data_path(model: Path, number: int) -> Path:
    """Return the path of data file `number`, named as in Transformers.js: NAME.onnx_data, NAME.onnx_data_1, ..."""
    return model.with_name(f"{model.name}_data{f'_{number}' if number else ''}")


def data_files(model: Path) -> list[Path]:
    """List, in order, the existing files beside `model` whose names follow `data_path`, whoever wrote them."""
    pattern = re.compile(re.escape(model.name) + r"_data(_[1-9]\d*)?")
    beside = model.parent.iterdir() if model.parent.is_dir() else ()
    found = (file for file in beside if pattern.fullmatch(file.name) and file.is_file())
    return sorted(found, key=lambda file: (len(file.name), file.name))
