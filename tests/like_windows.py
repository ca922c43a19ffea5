"""Make this process, on Linux, lack what Windows or macOS lacks, and keep Windows' rule on open files."""

import contextlib
import errno
import os
import sys
from pathlib import Path

import pytest
import threadpoolctl
from tiny_models import chain_data

import onnxpress
from onnxpress.graph import layout

ABSENT_FUNCTIONS = (
    *("pread", "preadv", "pwrite", "pwritev", "readv", "writev", "sendfile", "copy_file_range", "splice"),
    *("fork", "forkpty", "killpg", "setsid", "getpgid", "wait4", "nice", "register_at_fork", "sysconf", "uname"),
    *("posix_fadvise", "posix_fallocate", "fdatasync", "sync", "statvfs", "mkfifo", "memfd_create", "chown", "fchmod"),
    *("sched_getaffinity", "sched_setaffinity", "getloadavg", "getuid", "geteuid", "symlink"),
    *("O_DIRECTORY", "O_NOFOLLOW", "O_TMPFILE", "O_DIRECT", "O_NONBLOCK"),
)
_IN_USE = "The process cannot access the file because it is being used by another process"


def _files_in_use():
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            mapped.update([str(link.readlink())] if link.is_file() else [])
    return mapped


def _keep_windows_rules(event, arguments):
    if event in ("os.link", "os.symlink"):
        raise OSError(errno.EPERM, "There are no links on this drive")
    if event == "open" and arguments[1] is None and sys._getframe(1).f_globals["__name__"].startswith("onnxpress"):
        if Path(arguments[0]).is_dir():
            raise PermissionError(errno.EACCES, "A folder cannot be opened")
    elif event in ("os.rename", "os.remove"):
        names, in_use = arguments[:2] if event == "os.rename" else arguments[:1], _files_in_use()
        folder = Path() if arguments[-1] == -1 else Path(f"/proc/self/fd/{arguments[-1]}")
        for path in ((folder / name).resolve() for name in names):
            if any(f"{file}/".startswith(f"{path}/") for file in in_use):
                raise PermissionError(errno.EACCES, _IN_USE, str(path))


def use_every_output_twice(model, folder):
    threadpoolctl.threadpool_info()  # on Linux, its older versions call os.uname once, to find the C library
    for name in ABSENT_FUNCTIONS:
        if name not in ("statvfs", "sendfile"):  # shutil chose these as it was imported
            vars(os).pop(name, None)
    sys.modules["resource"] = None
    sys.addaudithook(_keep_windows_rules)
    layout.PROTOBUF_LIMIT = 30_000  # so that weights go to data files, which ONNX Runtime maps

    for precision in ("fp32,int8", "fp32"):
        assert onnxpress.build(model, folder / "out", precision=precision, data=chain_data()).passed
        assert onnxpress.verify(folder / "out").passed
        onnxpress.quantize(model, folder / "small.onnx", external_data=True)
        assert onnxpress.optimize(model, folder / "plain.onnx").passed
    with (folder / "out/onnx/model.onnx_data").open("rb"), pytest.raises(onnxpress.OnnxpressError, match="being used"):
        onnxpress.build(model, folder / "out", samples=8)
    assert not list(folder.rglob(".*"))
    assert onnxpress.verify(folder / "out").passed
