"""Write a model atomically: whenever the process dies, its path holds either the old model or the new one."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxpress.disk.files import behind_link, inherit_permissions, sync_file, sync_names
from onnxpress.disk.locks import locked
from onnxpress.disk.replacing import explaining_writes
from onnxpress.errors import OnnxpressError
from onnxpress.graph import layout
from onnxpress.graph.locations import data_files, data_path
from onnxpress.graph.reading import is_onnx, read_model
from onnxpress.graph.tensor_writer import write_tensors

# This metadata key marks a file that onnxpress wrote, whose data files may therefore be replaced.
WRITER_KEY = "onnxpress.precision"
DEFAULT_THREADS = min(os.cpu_count() or 1, 4)


@dataclass(frozen=True)
class Draft:
    """A model laid out for `path`, with its size known and nothing written yet."""

    path: Path
    outline: layout.Outline
    graph: layout.FileLayout
    data: tuple[layout.FileLayout, ...]

    @property
    def size(self) -> int:
        return self.graph.size + sum(chunk.size for chunk in self.data)

    @property
    def data_paths(self) -> tuple[Path, ...]:
        return tuple(data_path(self.path, number) for number in range(len(self.data)))

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, *self.data_paths)


def draft(model: ir.Model, path: Path, external_data: bool | None = None, max_file_bytes: int | None = None) -> Draft:
    """Lay `model` out as one file while it fits, unless `external_data` says otherwise.

    With `max_file_bytes`, one file must also fit that limit, and external data is split into files of that size.
    If `path` is a symbolic link, the draft is for the link's target.
    """
    given, path = path, behind_link(path)
    outline = layout.outline(model)
    whole = layout.one_file(outline)
    fits = whole.size <= layout.PROTOBUF_LIMIT
    if external_data is False and not fits:
        raise OnnxpressError(
            f"The result takes {whole.size / 1e9:.2f} GB, and one ONNX file holds at most 2.14 GB. "
            "Leave out --one-file."
        )
    fits = fits and (max_file_bytes is None or whole.size <= max_file_bytes)
    if not outline.large or external_data is False or (fits and not external_data):
        return Draft(path, outline, whole, ())
    data = layout.chunks(outline, max_file_bytes)
    names = [data_path(path, number).name for number in range(len(data))]
    # A runtime looks for the data beside the link that it opened, not beside the link's target.
    if any(os.path.realpath(given.with_name(name)) != os.path.realpath(path.with_name(name)) for name in names):
        raise OnnxpressError(
            f"{given} is a link into another folder, and a runtime that opened it would not find the result's data "
            f"file there. Give {path} as the output, or remove the link."
        )
    return Draft(path, outline, layout.graph_file(outline, data, names), data)


def check_destination(path: Path, inputs: Sequence[Path]) -> None:
    try:
        exists = path.exists()
    except OSError as error:
        raise OnnxpressError(f"Cannot write {path}: {error.strerror}. Choose another name.") from error
    if not exists:
        if behind_link(path).is_symlink():
            raise OnnxpressError(f"{path} is a link that leads back to itself. Remove it, or choose another name.")
        return
    if path.is_dir():
        raise OnnxpressError(f"{path} is a folder. Give the name of the file to write, such as {path / 'model.onnx'}.")
    if not path.is_file():
        raise OnnxpressError(f"{path} is not an ordinary file. Give the name of the file to write.")
    if any(path.samefile(file) for file in inputs):
        raise OnnxpressError(f"The output {path} is the same file as the input. Choose another name.")
    with explaining_writes(path):
        if path.stat().st_size and not is_onnx(path):
            raise OnnxpressError(
                f"{path} exists and is not an ONNX model, so it was not overwritten. Remove it, or choose another name."
            )


def write(
    model: Draft,
    inputs: Sequence[Path] = (),
    threads: int = DEFAULT_THREADS,
    on_share: Callable[[float], None] = lambda share: None,
) -> None:
    """Write `model`, but never over one of `inputs`, a file that is not ONNX, or another model's data file.

    The new files inherit the old ones' permissions, and the old ones stay until the new ones are on disk.
    """
    check_destination(model.path, inputs)
    with explaining_writes(model.path):
        model.path.parent.mkdir(parents=True, exist_ok=True)
        with locked(model.path.with_name(f".{model.path.name}.onnxpress.lock")):
            try:
                _clear_litter(model.path)
                old_data = [file for file in _own_data(model.path) if not any(map(file.samefile, inputs))]
                _check_room(model, old_data)
                _replace(model, old_data, threads, on_share)
            finally:
                with contextlib.suppress(OSError):  # the next run tries again
                    _clear_litter(model.path)


def _check_room(model: Draft, old_data: Sequence[Path]) -> None:
    for file in model.data_paths:
        if file not in old_data and os.path.lexists(file):
            raise OnnxpressError(
                f"The weights would go to {file}, which holds something else. Move it, or choose another name."
            )
    free = shutil.disk_usage(model.path.parent).free
    if free < model.size:
        raise OSError(errno.ENOSPC, f"it needs {model.size / 1e6:,.2f} MB and the disk has {free / 1e6:,.2f} MB free")


def _replace(model: Draft, old_data: Sequence[Path], threads: int, on_share: Callable[[float], None]) -> None:
    # Several files cannot be renamed at once. So first switch to a graph that names the new data by temporary
    # names, then give the data its real names as well, then switch to the graph that uses those.
    path = model.path
    replaces = path.exists()

    def settled(new: Path, old: Path) -> Path:
        if replaces:
            sync_file(new)
            inherit_permissions(old if old.exists() else path, new)
        return new

    def switch(new: Path, old: Path) -> None:
        if replaces:  # first make durable the names that `new` refers to, and the earlier renames
            sync_names(path.parent)
        new.replace(old)

    new_data = _fill_data(model, threads, on_share)
    final = settled(_fill(path, "graph", model.graph, *(() if model.data else (threads, on_share))), path)
    second_names = [_second_name(file, path) for file in new_data]
    for first_name, second_name, file in zip(new_data, second_names, model.data_paths, strict=True):
        for name in [first_name] if first_name.samefile(second_name) else [first_name, second_name]:
            settled(name, file)
    spare = [file for file in old_data if file not in model.data_paths]
    for file in spare:
        # Once the old graph is gone, only this hard link tells a later run that the old data can be deleted.
        with contextlib.suppress(OSError):
            os.link(file, _temporary(path, "stale"))
    if new_data:
        interim = layout.graph_file(model.outline, model.data, [file.name for file in new_data])
        switch(settled(_fill(path, "interim", interim), path), path)
    for second_name, file in zip(second_names, model.data_paths, strict=True):
        switch(second_name, behind_link(file))
    switch(final, path)
    if replaces:
        sync_names(path.parent)
    for file in spare:
        file.unlink()


def _fill_data(model: Draft, threads: int, on_share: Callable[[float], None]) -> list[Path]:
    files, done = [], 0

    def report(share: float) -> None:
        on_share((done + share * chunk.size) / max(model.size - model.graph.size, 1))

    for chunk in model.data:
        files.append(_fill(model.path, "data", chunk, threads, report))
        done += chunk.size
    return files


def _second_name(file: Path, output: Path) -> Path:
    name = _temporary(output, "link")
    try:
        os.link(file, name)
    except OSError:  # a file system without hard links
        shutil.copyfile(file, _created(name, output))
    return name


def _fill(
    output: Path,
    role: str,
    file: layout.FileLayout,
    threads: int = 1,
    on_share: Callable[[float], None] = lambda share: None,
) -> Path:
    path = _created(_temporary(output, role), output)
    with path.open("r+b") as stream:
        stream.truncate(file.size)
        for offset, content in file.fixed:
            stream.seek(offset)
            stream.write(content)
    write_tensors(path, file.placed, threads, on_share)
    return path


def _created(path: Path, output: Path) -> Path:
    """Create the empty file `path`. If it will replace `output`, keep it private until it gets those permissions."""
    path.touch(0o600 if output.exists() else 0o666, exist_ok=False)
    return path


def _temporary(path: Path, role: str) -> Path:
    names = (path.with_name(f".{path.name}.onnxpress-{role}{count}") for count in itertools.count())
    return next(name for name in names if not name.exists())


def _files_of_ours(path: Path) -> tuple[Path, ...]:
    """Return the resolved graph and data files of the model at `path`, or nothing if onnxpress did not write it."""
    try:
        old = read_model(path)
    except (OnnxpressError, OSError):
        return ()
    return old.files if WRITER_KEY in old.model.metadata_props else ()


def _own_data(path: Path) -> list[Path]:
    """The data files that belong to the model at `path`, if onnxpress wrote it."""
    found = data_files(path)
    ours = _files_of_ours(path) if found else ()
    # A run that was killed between its renames leaves a graph that names temporary data, beside stale real data.
    unfinished = sum(file.name.startswith(f".{path.name}.onnxpress-") for file in ours)
    stale = [data_path(path, number) for number in range(unfinished)]
    return [file for file in found if file.resolve() in ours or file in stale]


def _clear_litter(path: Path) -> None:
    """Remove temporary files that the model at `path` does not need. The caller's lock ensures none is in use."""
    pattern = re.compile(re.escape(f".{path.name}.onnxpress-") + r"[a-z]+\d+")
    litter = [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
    needed = _files_of_ours(path) if litter else ()
    marks = [file for file in litter if file.name.rpartition("-")[2].startswith("stale")]
    for data in data_files(path) if marks else ():
        if any(map(data.samefile, marks)) and data.resolve() not in needed:
            data.unlink()
    for file in litter:
        if file.resolve() not in needed:
            file.unlink(missing_ok=True)
