"""Put a bundle in place whole or not at all, and never over anyone else's files.

The new bundle is made in a hidden folder inside the output folder, which may be a mount point or the working
directory and so cannot be swapped for another. One rename marks it ready. From then on, moving its files into
place is safe to repeat, and whoever next comes across a ready folder finishes the job. Whoever changes the output
folder holds its lock.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxpress.bundle.manifest import MANIFEST, has_hash, read_manifest
from onnxpress.disk.failures import disk_failure, way_out
from onnxpress.disk.locks import BusyError, locked
from onnxpress.disk.permissions import behind_link, inherit_permissions
from onnxpress.disk.scratch import lock_of, scratch_folder
from onnxpress.disk.syncing import sync_file, sync_names, sync_tree
from onnxpress.errors import OnnxpressError

_READY, _WORKING = ".onnxpress-ready", ".onnxpress-working"
# Git and file browsers leave these. They are no sign of a mistaken folder, and they are never touched.
_BYSTANDERS = (".git", ".gitattributes", ".gitignore", ".DS_Store", "Thumbs.db", "desktop.ini", ".cache", "lost+found")
_PATIENCE_SECONDS = 10  # for another process to end its move, which is a rename for each file


@dataclass(frozen=True)
class Stage:
    bundle: Path  # what ends up here is published
    scratch: Path


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Stage]:
    with _explained(output):
        if output.exists() and not output.is_dir():
            raise OnnxpressError(f"{output} is a file. Give a folder for the bundle, new or empty.")
        with scratch_folder(output / _WORKING) as working:
            _move_into_place(output)
            _refuse_unless_replaceable(output)
            stage = Stage(working / "bundle", working / "scratch")
            stage.bundle.mkdir()
            stage.scratch.mkdir()
            if _own_files(output):  # they may be private, and the new files get their permissions only at the end
                working.chmod(0o700)
            yield stage
            sync_tree(stage.bundle)
            _refuse_unless_replaceable(output)
            _keep_permissions(stage.bundle, output)
            _mark_ready(stage.bundle, output)
            _move_into_place(output)


def is_publishing(output: Path) -> bool:
    return (output / _READY).is_dir()


def finish_publishing(output: Path) -> None:
    """Wait for a build that is moving its files into `output`, or do that in its place if it has died."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while is_publishing(output):
        try:
            with locked(lock_of(output / _WORKING)):
                _move_into_place(output)
        except (BusyError, OSError) as error:  # without the right to write, we cannot tell whether the build lives
            if time.monotonic() < deadline:
                time.sleep(0.02)
            elif isinstance(error, OSError):
                raise OnnxpressError(
                    f"A build stopped while it moved its files into {output}, and the move cannot be finished: "
                    f"{error.strerror}. {way_out(error)}, or copy the folder with its hidden files and use the copy."
                ) from error
            else:
                raise OnnxpressError(f"A build is moving its files into {output}. Try again once it ends.") from None


@contextlib.contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise OnnxpressError(f"Another build is writing to {output}. Wait for it, or choose another folder.") from None
    except (OnnxpressError, BrokenPipeError):  # a closed pipe is the progress's, and no fault of the folder
        raise
    except Exception as error:
        failure = disk_failure(error) or error
        if not isinstance(failure, OSError):
            raise
        reason, folder = failure.strerror or failure, output.absolute()
        # A failed copy names its source first.
        path = Path(str(failure.filename2 or failure.filename or folder)).absolute()
        if not path.is_relative_to(folder) and not folder.is_relative_to(path):
            raise OnnxpressError(f"Cannot use {failure.filename}: {reason}. {way_out(failure)}.") from error
        raise OnnxpressError(
            f"Cannot write to {output}: {reason}. {way_out(failure)}, or choose another folder."
        ) from error


def _keep_permissions(bundle: Path, output: Path) -> None:
    """A file takes those of the one it replaces. One with a new name follows the most private in its folder."""
    old_files = [output / name for name in (*_own_files(output), MANIFEST) if (output / name).is_file()]
    for new in filter(Path.is_file, bundle.rglob("*")) if old_files else ():
        place = output / new.relative_to(bundle)
        beside = [old for old in old_files if old.parent == place.parent] or [output / MANIFEST]
        most_private = min(beside, key=lambda old: (old.stat().st_mode & 0o077).bit_count())
        inherit_permissions(place if place in old_files else most_private, new)


def _mark_ready(bundle: Path, output: Path) -> None:
    try:
        bundle.rename(output / _READY)
    except PermissionError:  # Windows moves no folder while a session maps a file in it, even one that is garbage
        gc.collect()
        bundle.rename(output / _READY)
    sync_names(output)


def _move_into_place(output: Path) -> None:
    ready = output / _READY
    if (ready / MANIFEST).is_file():
        for name in _own_files(output).keys() - read_manifest(ready).hashes.keys():
            (output / name).unlink(missing_ok=True)
            for folder in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # other files are still in it
                    (output / folder).rmdir()
        _merge(ready, output)
    if ready.is_dir():
        shutil.rmtree(ready)


def _merge(source: Path, target: Path) -> None:
    """By renames, since a full disk may have no room for a new folder. The manifest goes last."""
    for path in sorted(source.iterdir(), key=lambda path: path.name == MANIFEST):
        if path.is_dir() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        elif path.name not in _BYSTANDERS:
            _move(path, behind_link(target / path.name))


def _move(new: Path, place: Path) -> None:
    try:
        new.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A link led to another disk, which no rename reaches.
        copy = place.with_name(f".{place.name}.onnxpress-copy")
        copy.unlink(missing_ok=True)
        copy.touch(0o600)
        shutil.copyfile(new, copy)
        sync_file(copy)
        inherit_permissions(new, copy)
        copy.replace(place)
        new.unlink()


def _own_files(output: Path) -> Mapping[str, str]:
    if not (output / MANIFEST).is_file():
        return {}
    try:
        return read_manifest(output).hashes
    except OnnxpressError as error:
        raise OnnxpressError(
            f"{error} Without its manifest, onnxpress cannot tell which files in {output} are its own, so nothing was "
            "touched. Empty the folder, or choose another."
        ) from error


def _refuse_unless_replaceable(output: Path) -> None:
    ours = _own_files(output)
    places = [os.path.realpath(output / name) for name in ours]
    if len(set(places)) < len(places):
        raise OnnxpressError(
            f"Two files in {output} are links to the same file, so writing one would change the other. Nothing was "
            "touched. Remove the links, or choose another folder."
        )
    for top in sorted(output.iterdir()):
        if top.name in (*_BYSTANDERS, MANIFEST, _WORKING, lock_of(output / _WORKING).name):
            continue
        for path in top.rglob("*") if top.is_dir() and not top.is_symlink() else [top]:
            name = path.relative_to(output).as_posix()
            if (path.is_dir() and not path.is_symlink()) or path.name in _BYSTANDERS:
                continue
            if name not in ours or not has_hash(path, ours[name]):
                whose = "has changed since onnxpress wrote it" if name in ours else "onnxpress did not write"
                raise OnnxpressError(
                    f"{output} holds {name}, which {whose}. Nothing was touched. Move that file, or choose a new "
                    "or empty folder."
                )
            _refuse_if_held(behind_link(path))


def _refuse_if_held(path: Path) -> None:
    """Found out during the move, this would leave half of each bundle."""
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, f"its folder {path.parent.name} is read-only")
    path.rename(path)  # which changes nothing, but fails on Windows if the file is open
