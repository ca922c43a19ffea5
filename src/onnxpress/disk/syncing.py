"""Wait until files are on the disk, so that a rename cannot outlive them in a power cut."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path


def sync_tree(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            sync_tree(path)
        else:
            sync_file(path)
    sync_names(folder)


def sync_file(path: Path) -> None:
    _sync(path, os.O_RDWR)  # Windows syncs only what is open for writing


def sync_names(folder: Path) -> None:
    with contextlib.suppress(PermissionError):  # Windows does not open folders
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have nothing to sync
            raise
    finally:
        os.close(descriptor)
