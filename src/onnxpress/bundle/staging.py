"""Move a bundle into its output folder completely or not at all, and never over files that onnxpress did not write.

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
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxpress.disk.files import behind_link, disk_failure, inherit_permissions, sync_names, sync_tree, way_out
from onnxpress.disk.locks import BusyError, lock_of, scratch_folder
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.manifest import MANIFEST, has_hash
from onnxpress.runtime.publishing import BYSTANDERS, READY, WORKING, move_into_place, own_files


@dataclass(frozen=True)
class Stage:
    bundle: Path  # what ends up here is published
    scratch: Path


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Stage]:
    with _explained(output):
        if output.exists() and not output.is_dir():
            raise OnnxpressError(f"{output} is a file. Give a folder for the bundle, new or empty.")
        with scratch_folder(output / WORKING) as working:
            move_into_place(output)
            _refuse_unless_replaceable(output)
            stage = Stage(working / "bundle", working / "scratch")
            stage.bundle.mkdir()
            stage.scratch.mkdir()
            if own_files(output):  # they may be private, and the new files get their permissions only at the end
                working.chmod(0o700)
            yield stage
            sync_tree(stage.bundle)
            _refuse_unless_replaceable(output)
            _keep_permissions(stage.bundle, output)
            _mark_ready(stage.bundle, output)
            move_into_place(output)


@contextlib.contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise OnnxpressError(f"Another build is writing to {output}. Wait for it, or choose another folder.") from None
    except (OnnxpressError, BrokenPipeError):  # a broken pipe comes from printing progress, not from the folder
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
    """Give each new file the permissions of the file it replaces, or else of the most private file in its folder."""
    old_files = [output / name for name in (*own_files(output), MANIFEST) if (output / name).is_file()]
    for new in filter(Path.is_file, bundle.rglob("*")) if old_files else ():
        place = output / new.relative_to(bundle)
        beside = [old for old in old_files if old.parent == place.parent] or [output / MANIFEST]
        most_private = min(beside, key=lambda old: (old.stat().st_mode & 0o077).bit_count())
        inherit_permissions(place if place in old_files else most_private, new)


def _mark_ready(bundle: Path, output: Path) -> None:
    try:
        bundle.rename(output / READY)
    except PermissionError:  # Windows cannot move a folder while an uncollected session still maps a file in it
        gc.collect()
        bundle.rename(output / READY)
    sync_names(output)


def _refuse_unless_replaceable(output: Path) -> None:
    ours = own_files(output)
    places = [os.path.realpath(output / name) for name in ours]
    if len(set(places)) < len(places):
        raise OnnxpressError(
            f"Two files in {output} are links to the same file, so writing one would change the other. Nothing was "
            "touched. Remove the links, or choose another folder."
        )
    for top in sorted(output.iterdir()):
        if top.name in (*BYSTANDERS, MANIFEST, WORKING, lock_of(output / WORKING).name):
            continue
        for path in top.rglob("*") if top.is_dir() and not top.is_symlink() else [top]:
            name = path.relative_to(output).as_posix()
            if (path.is_dir() and not path.is_symlink()) or path.name in BYSTANDERS:
                continue
            if name not in ours or not has_hash(path, ours[name]):
                whose = "has changed since onnxpress wrote it" if name in ours else "onnxpress did not write"
                raise OnnxpressError(
                    f"{output} holds {name}, which {whose}. Nothing was touched. Move that file, or choose a new "
                    "or empty folder."
                )
            _refuse_if_held(behind_link(path))


def _refuse_if_held(path: Path) -> None:
    """Raise if `path` cannot be replaced. Finding that out during the move would leave half of each bundle."""
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, f"its folder {path.parent.name} is read-only")
    path.rename(path)  # this changes nothing, but fails on Windows if the file is open
