"""Locks that the system lets go of when their holder dies, however it dies."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


class BusyError(Exception):
    """Another process or thread holds the lock."""


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold the file `path`, which is made for this and removed afterwards."""
    while True:
        with path.open("ab", buffering=0) as file:
            if not _lock(file.fileno(), wait):
                raise BusyError
            if not _is_at(path, file.fileno()):  # its last holder removed it after we had opened it
                continue
            try:
                yield
            finally:
                # Removed while it is held, so that nobody is left holding a file with no name. Windows allows
                # that only once everyone has closed it, which comes to the same.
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
