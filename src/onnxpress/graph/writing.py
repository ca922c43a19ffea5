"""Write a model so that, whenever the process dies, its path holds the old model or the new one."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import psutil

from onnxpress.errors import OnnxpressError
from onnxpress.graph import layout
from onnxpress.graph.reading import read_model
from onnxpress.graph.streaming import pour

# In a model's metadata, this marks a file as ours, and so its data file as ours to replace.
WRITER_KEY = "onnxpress.precision"
MAX_DEFAULT_THREADS = 4


@dataclass(frozen=True)
class Draft:
    """A model laid out for `path`, with its size known and nothing written yet."""

    path: Path
    outline: layout.Outline
    graph: layout.FileLayout
    data: layout.FileLayout | None

    @property
    def size(self) -> int:
        return self.graph.size + (self.data.size if self.data else 0)

    @property
    def data_path(self) -> Path:
        return _data_path(self.path)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, self.data_path) if self.data else (self.path,)


def _data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}_data")


def draft(model: ir.Model, path: Path, external_data: bool | None = None) -> Draft:
    """Lay `model` out as one file while it fits, unless `external_data` says otherwise."""
    outline = layout.outline(model)
    whole = layout.one_file(outline)
    fits = whole.size <= layout.PROTOBUF_LIMIT
    if external_data is False and not fits:
        raise OnnxpressError(
            f"The result takes {whole.size / 1e9:.2f} GB, and one ONNX file holds at most 2.14 GB. "
            "Leave out --one-file."
        )
    if not outline.large or (fits and not external_data):
        return Draft(path, outline, whole, None)
    data = layout.data_file(outline)
    return Draft(path, outline, layout.graph_file(outline, data, _data_path(path).name), data)


def check_destination(path: Path, inputs: Sequence[Path]) -> None:
    try:
        exists = path.exists()
    except OSError as error:
        raise OnnxpressError(f"Cannot write {path}: {error.strerror}. Choose another name.") from error
    if not exists:
        return
    if path.is_dir():
        raise OnnxpressError(f"{path} is a folder. Give the name of the file to write, such as {path / 'model.onnx'}.")
    if not path.is_file():
        raise OnnxpressError(f"{path} is not an ordinary file. Give the name of the file to write.")
    if any(path.samefile(file) for file in inputs):
        raise OnnxpressError(f"The output {path} is the same file as the input. Choose another name.")


def write(
    model: Draft,
    inputs: Sequence[Path] = (),
    threads: int | None = None,
    on_share: Callable[[float], None] = lambda share: None,
) -> None:
    """Write `model`, never over any of `inputs` or over a data file that is not the old output's own."""
    check_destination(model.path, inputs)
    threads = threads or min(os.cpu_count() or 1, MAX_DEFAULT_THREADS)
    try:
        model.path.parent.mkdir(parents=True, exist_ok=True)
        _clear_litter(model.path)
        owns_data = _owns_data(model) and not any(model.data_path.samefile(file) for file in inputs)
        if model.data and not owns_data and os.path.lexists(model.data_path):
            raise OnnxpressError(
                f"The weights would go to {model.data_path}, which holds something else. "
                "Move it, or choose another name."
            )
        free = shutil.disk_usage(model.path.parent).free
        if free < model.size:
            raise OSError(
                errno.ENOSPC, f"it needs {model.size / 1e6:,.0f} MB and the disk has {free / 1e6:,.0f} MB free"
            )
        if model.data:
            _write_pair(model, model.data, threads, on_share)
        else:
            _write_one(model, owns_data, threads, on_share)
    except OSError as error:
        way_out = "Free some disk space" if error.errno == errno.ENOSPC else "Check the folder's permissions and quota"
        raise OnnxpressError(
            f"Cannot write {model.path}: {error.strerror}. {way_out}, or write somewhere else."
        ) from error
    finally:
        with contextlib.suppress(OSError):  # the next run tries again
            _clear_litter(model.path)


def _write_one(model: Draft, owns_data: bool, threads: int, on_share: Callable[[float], None]) -> None:
    graph = _fill(_temporary(model.path, "graph"), model.graph, threads, on_share)
    if owns_data:
        # Once the old graph is gone, only this second name tells a later run that the old data is litter.
        with contextlib.suppress(OSError):
            os.link(model.data_path, _temporary(model.path, "stale"))
    graph.replace(model.path)
    if owns_data:
        model.data_path.unlink()


def _write_pair(model: Draft, data: layout.FileLayout, threads: int, on_share: Callable[[float], None]) -> None:
    # Two files cannot be renamed at once. So first switch to a graph that names the new data by its temporary
    # name, then give the data its real name as well, then switch to the graph that uses that.
    new_data = _fill(_temporary(model.path, "data"), data, threads, on_share)
    interim = _fill(_temporary(model.path, "interim"), layout.graph_file(model.outline, data, new_data.name))
    final = _fill(_temporary(model.path, "graph"), model.graph)
    second_name = _temporary(model.path, "link")
    try:
        os.link(new_data, second_name)
    except OSError:  # a file system without hard links
        shutil.copyfile(new_data, second_name)
    interim.replace(model.path)
    second_name.replace(model.data_path)
    final.replace(model.path)


def _fill(
    path: Path, file: layout.FileLayout, threads: int = 1, on_share: Callable[[float], None] = lambda share: None
) -> Path:
    with path.open("xb") as stream:
        stream.truncate(file.size)
        for offset, content in file.fixed:
            stream.seek(offset)
            stream.write(content)
    pour(path, file.placed, threads, on_share)
    return path


def _temporary(path: Path, role: str) -> Path:
    names = (path.with_name(f".{path.name}.onnxpress-{os.getpid()}-{role}{count}") for count in range(1000))
    return next(name for name in names if not name.exists())


def _files_of_ours(path: Path) -> tuple[Path, ...]:
    """The real files of the model at `path`, if onnxpress wrote it."""
    try:
        old = read_model(path)
    except (OnnxpressError, OSError):
        return ()
    return old.files if WRITER_KEY in old.model.metadata_props else ()


def _owns_data(model: Draft) -> bool:
    # A run that was killed between its renames leaves a graph that names temporary data, beside stale real data.
    return model.data_path.is_file() and any(
        file == model.data_path.resolve() or file.name.startswith(f".{model.path.name}.onnxpress-")
        for file in _files_of_ours(model.path)
    )


def _clear_litter(path: Path) -> None:
    """Remove this run's temporary files and those of dead runs, unless the model at `path` depends on them."""
    pattern = re.compile(re.escape(f".{path.name}.onnxpress-") + r"(\d{1,9})-[a-z]+\d+")
    litter = [
        file
        for file in (path.parent.iterdir() if path.parent.is_dir() else ())
        if (match := pattern.fullmatch(file.name))
        and (int(match[1]) == os.getpid() or not psutil.pid_exists(int(match[1])))
    ]
    needed = _files_of_ours(path) if litter else ()
    data = _data_path(path)
    marks = [file for file in litter if file.name.rpartition("-")[2].startswith("stale")]
    if data.is_file() and any(map(data.samefile, marks)) and data.resolve() not in needed:
        data.unlink()
    for file in litter:
        if file.resolve() not in needed:
            file.unlink(missing_ok=True)
