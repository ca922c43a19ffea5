"""Tell a failure of the disk from other errors, and say what to do about it."""

from __future__ import annotations

import errno
import os
import re
import sys

_FULL = (errno.ENOSPC, errno.EDQUOT)
_REFUSALS = (*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG, errno.EIO)
# Libraries written in Rust raise errors of their own, which end in the system's number.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")


def disk_failure(error: BaseException) -> OSError | None:
    """The disk's refusal that `error` is or quotes, if any."""
    if not isinstance(error, OSError) or error.errno is None:
        if not (quoted := _RUST_ERROR.search(str(error))):
            return None
        number = int(quoted[1])
        # On Windows the number is Windows' own, which the fourth argument translates.
        code = OSError(number, "", None, number).errno or number
        error = OSError(code, os.strerror(code))
    return error if error.errno in _REFUSALS else None


def way_out(error: OSError) -> str:
    if error.errno in _FULL:
        return "Free some disk space"
    if error.errno == errno.EROFS:
        return "Mount it for writing"
    if isinstance(error, PermissionError):
        in_use = ", close any program that has its files open" if sys.platform == "win32" else ""
        return f"Check its permissions{in_use}"
    return "Check its path and its disk"
