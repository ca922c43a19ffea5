"""Write files safely: explain disk errors, keep a replaced file's permissions, and sync before renaming."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
from pathlib import Path

_FULL = (errno.ENOSPC, errno.EDQUOT)
_REFUSALS = (*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG, errno.EIO)
# Libraries written in Rust raise their own exceptions, whose message ends in the OS error number.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")


def disk_failure(error: BaseException) -> OSError | None:
    """Return the OSError that `error` is or quotes, if it means that the disk refused a write."""
    if not isinstance(error, OSError) or error.errno is None:
        if not (quoted := _RUST_ERROR.search(str(error))):
            return None
        number = int(quoted[1])
        # On Windows the number is Windows' own, which the fourth argument translates.
        code = OSError(number, "", None, number).errno or number
        error = OSError(code, os.strerror(code))
    return error if error.errno in _REFUSALS else None


def way_out(error: OSError) -> str:
    """Return advice for the user on how to fix a disk error."""
    if error.errno in _FULL:
        return "Free some disk space"
    if error.errno == errno.EROFS:
        return "Mount it for writing"
    if isinstance(error, PermissionError):
        in_use = ", close any program that has its files open" if sys.platform == "win32" else ""
        return f"Check its permissions{in_use}"
    return "Check its path and its disk"


def inherit_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode and access list of `old`, and its owner and group as far as we may."""
    before = old.stat()
    shutil.copystat(old, new)
    os.utime(new)  # copystat copied the times too
    if new.stat().st_gid != before.st_gid:
        try:
            shutil.chown(new, group=before.st_gid)
        except OSError:  # we are not in that group, and its rights must not pass to ours
            new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG | (before.st_mode & stat.S_IRWXO) << 3)
    if new.stat().st_uid != before.st_uid:
        with contextlib.suppress(OSError):  # only root may give a file away
            shutil.chown(new, user=before.st_uid)


def behind_link(path: Path) -> Path:
    """Return the file that a write to `path` should replace, following a symlink even if it dangles."""
    return Path(os.path.realpath(path)) if os.path.islink(path) else path  # noqa: PTH114 (it never raises)


def sync_tree(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            sync_tree(path)
        else:
            sync_file(path)
    sync_names(folder)


def sync_file(path: Path) -> None:
    """Wait until the file is on the disk, so that a power cut after renaming it cannot leave it empty."""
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


def file_version(path: Path) -> tuple[int, int, int] | None:
    """Return something that changes whenever the file does, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
