"""Let a file that replaces another be read and written by the same people."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path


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
    """The file that writing to `path` should replace: where it leads if it is a link, even to nothing yet."""
    return Path(os.path.realpath(path)) if os.path.islink(path) else path  # noqa: PTH114 (it never raises)
