"""Put a bundle in place whole or not at all, and never over anyone else's files.

The new bundle is made in a hidden folder inside the output folder, which may be a mount point or the working
directory and so cannot be swapped for another. One rename marks it ready. From then on, moving its files into
place is safe to repeat, and whoever next comes across a ready folder finishes the job.
"""

from __future__ import annotations

import contextlib
import errno
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from onnxpress.bundle.manifest import MANIFEST, file_hash, read_manifest
from onnxpress.errors import OnnxpressError

_READY = ".onnxpress-ready"
_WORKING = re.compile(r"\.onnxpress-(\d{1,9})-\w+")
# Git and file browsers leave these. They are no sign of a mistaken folder, and they are never touched.
_BYSTANDERS = (".git", ".gitattributes", ".gitignore", ".DS_Store", "Thumbs.db", ".cache", "lost+found")


@dataclass(frozen=True)
class Stage:
    bundle: Path  # what ends up here is published
    scratch: Path


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Stage]:
    if output.exists() and not output.is_dir():
        raise OnnxpressError(f"{output} is a file. Give a folder for the bundle, new or empty.")
    made = [folder for folder in (output, *output.parents) if not folder.exists()]
    working = None
    try:
        output.mkdir(parents=True, exist_ok=True)
        finish_publishing(output)
        _clear_dead_builds(output)
        _refuse_strangers(output)
        working = Path(tempfile.mkdtemp(prefix=f".onnxpress-{psutil.Process().pid}-", dir=output))
        stage = Stage(working / "bundle", working / "scratch")
        stage.bundle.mkdir()
        stage.scratch.mkdir()
        yield stage
        _refuse_strangers(output)
        stage.bundle.rename(output / _READY)
        finish_publishing(output)
    except OSError as error:
        if error.filename and not any(Path(error.filename).is_relative_to(folder) for folder in (output, *made)):
            raise OnnxpressError(f"Cannot use {error.filename}: {error.strerror}. Check its permissions.") from error
        way_out = "Free some disk space" if error.errno == errno.ENOSPC else "Check its permissions"
        raise OnnxpressError(
            f"Cannot write to {output}: {error.strerror or error}. {way_out}, or choose another folder."
        ) from error
    finally:
        if working is not None:
            shutil.rmtree(working, ignore_errors=True)
        for folder in made:
            with contextlib.suppress(OSError):  # it is not empty: the build went through
                folder.rmdir()


def finish_publishing(output: Path) -> None:
    ready = output / _READY
    if (ready / MANIFEST).is_file():
        if (output / MANIFEST).is_file():
            for name in read_manifest(output).hashes:
                (output / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # other files are still in its folder
                    (output / name).parent.rmdir()
            (output / MANIFEST).unlink()
        for name in (*read_manifest(ready).hashes, MANIFEST):
            if (ready / name).exists():
                (output / name).parent.mkdir(parents=True, exist_ok=True)
                (ready / name).replace(output / name)
    if ready.is_dir():
        shutil.rmtree(ready)


def _clear_dead_builds(output: Path) -> None:
    for folder in output.iterdir():
        if found := _WORKING.fullmatch(folder.name):
            # In a container every run may get the same id, so a process younger than the folder is not its maker.
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(int(found[1])).create_time() <= folder.stat().st_mtime + 2:
                    raise OnnxpressError(
                        f"Another build (process {found[1]}) is writing to {output}. Wait for it, or choose "
                        "another folder."
                    )
            shutil.rmtree(folder)


def _refuse_strangers(output: Path) -> None:
    ours = read_manifest(output).hashes if (output / MANIFEST).is_file() else {}
    for top in sorted(output.iterdir()):
        if top.name in (*_BYSTANDERS, MANIFEST) or _WORKING.fullmatch(top.name):
            continue
        for path in top.rglob("*") if top.is_dir() and not top.is_symlink() else [top]:
            name = path.relative_to(output).as_posix()
            if (path.is_dir() and not path.is_symlink()) or path.name in _BYSTANDERS:
                continue
            if name not in ours or not path.is_file() or file_hash(path) != ours[name]:
                whose = "has changed since onnxpress wrote it" if name in ours else "onnxpress did not write"
                raise OnnxpressError(
                    f"{output} holds {name}, which {whose}. Nothing was touched. Move that file, or choose a new "
                    "or empty folder."
                )
