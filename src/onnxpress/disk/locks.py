"""File locks that are released when their process dies, and the scratch folders that they guard."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


class BusyError(Exception):
    """Another process or thread holds the lock."""


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`, which is created for the purpose and removed afterwards."""
    while True:
        with path.open("ab", buffering=0) as file:
            if not _lock(file.fileno(), wait):
                raise BusyError
            if not _is_at(path, file.fileno()):  # its last holder removed it after we had opened it
                continue
            try:
                yield
            finally:
                # Unlink before unlocking, so that nobody is left holding a lock on a deleted file. Windows allows
                # the unlink only once everyone has closed the file, which is just as safe.
                try:
                    path.unlink()
                except OSError:
                    file.close()
                    with contextlib.suppress(OSError):
                        path.unlink()
            return


def _lock(descriptor: int, wait: bool) -> bool:
    from filelock import lock_descriptor  # slow to import, and reading a bundle seldom needs it

    try:
        return lock_descriptor(descriptor, blocking=wait)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    _warn_of_no_locks()
    return True


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@functools.cache
def _warn_of_no_locks() -> None:
    logging.getLogger("onnxpress").warning("This file system has no locks, so never let two runs write one output.")


def lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


@contextlib.contextmanager
def scratch_folder(folder: Path, wait: bool = False) -> Iterator[Path]:
    """Yield `folder`, emptied and locked. Raises BusyError if another run holds it, unless `wait` is set.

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
    if folder.exists():  # Windows cannot delete a file that a session maps, even an unreferenced session
        gc.collect()
        shutil.rmtree(folder, ignore_errors=True)
