"""A working folder under a fixed name, so that the next run finds and clears what a killed one left."""

from __future__ import annotations

import contextlib
import gc
import shutil
from collections.abc import Iterator
from pathlib import Path

from onnxpress.disk.locks import locked


def lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


@contextlib.contextmanager
def scratch_folder(folder: Path, wait: bool = False) -> Iterator[Path]:
    """`folder`, empty and ours alone. Raises BusyError while another run has it, unless told to `wait`.

    Afterwards it is removed, and so are the parents that were made for it, if nothing else was put in them.
    """
    made = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(lock_of(folder), wait):
            if folder.exists():
                shutil.rmtree(folder)
            try:
                folder.mkdir()
                yield folder
            finally:
                _remove(folder)
    finally:
        for parent in made:
            with contextlib.suppress(OSError):  # it is not empty
                parent.rmdir()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Windows keeps a file for as long as a session maps it, even one that is garbage
        gc.collect()
        shutil.rmtree(folder, ignore_errors=True)
