"""Move a finished bundle's files into its folder.

A build marks them ready with one rename. From then on the move is safe to repeat, and whoever next opens the folder
finishes it if the build has died.
"""

from __future__ import annotations

import contextlib
import errno
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from onnxpress.disk.files import behind_link, inherit_permissions, sync_file, way_out
from onnxpress.disk.locks import BusyError, lock_of, locked
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.manifest import MANIFEST, read_manifest

READY, WORKING = ".onnxpress-ready", ".onnxpress-working"
# Git and file browsers leave these. They are no sign of a mistaken folder, and they are never touched.
BYSTANDERS = (".git", ".gitattributes", ".gitignore", ".DS_Store", "Thumbs.db", "desktop.ini", ".cache", "lost+found")
_PATIENCE_SECONDS = 10  # for another process to end its move, which is a rename for each file


def is_publishing(output: Path) -> bool:
    return (output / READY).is_dir()


def finish_publishing(output: Path) -> None:
    """Wait for a build that is moving its files into `output`, or finish the move if the build has died."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while is_publishing(output):
        try:
            with locked(lock_of(output / WORKING)):
                move_into_place(output)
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


def move_into_place(output: Path) -> None:
    ready = output / READY
    if (ready / MANIFEST).is_file():
        for name in own_files(output).keys() - read_manifest(ready).hashes.keys():
            (output / name).unlink(missing_ok=True)
            for folder in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # other files are still in it
                    (output / folder).rmdir()
        _merge(ready, output)
    if ready.is_dir():
        shutil.rmtree(ready)


def _merge(source: Path, target: Path) -> None:
    """Move a tree into `target`, the manifest last. It only renames, since a full disk has no room for a new folder."""
    for path in sorted(source.iterdir(), key=lambda path: path.name == MANIFEST):
        if path.is_dir() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        elif path.name not in BYSTANDERS:
            _move(path, behind_link(target / path.name))


def _move(new: Path, place: Path) -> None:
    try:
        new.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A symlink leads to another file system, which a rename cannot cross.
        copy = place.with_name(f".{place.name}.onnxpress-copy")
        copy.unlink(missing_ok=True)
        copy.touch(0o600)
        shutil.copyfile(new, copy)
        sync_file(copy)
        inherit_permissions(new, copy)
        copy.replace(place)
        new.unlink()


def own_files(output: Path) -> Mapping[str, str]:
    if not (output / MANIFEST).is_file():
        return {}
    try:
        return read_manifest(output).hashes
    except OnnxpressError as error:
        raise OnnxpressError(
            f"{error} Without its manifest, onnxpress cannot tell which files in {output} are its own, so nothing was "
            "touched. Empty the folder, or choose another."
        ) from error
