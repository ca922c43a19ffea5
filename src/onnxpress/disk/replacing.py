"""Replace one file atomically, and explain a failure to write one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from onnxpress.disk.files import behind_link, inherit_permissions, sync_file, sync_names, way_out
from onnxpress.disk.locks import BusyError, scratch_folder
from onnxpress.errors import OnnxpressError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. That file replaces `path` if the block raises no exception."""
    with explaining_writes(path):
        target = behind_link(path)
        if target.exists() and not target.is_file():
            raise OnnxpressError(f"{path} is a folder or a device. Give the name of a file to write.")
        with scratch_folder(target.with_name(f".{target.name}.onnxpress")) as scratch:
            yield (unfinished := scratch / target.name)
            sync_file(unfinished)
            if target.exists():
                inherit_permissions(target, unfinished)
            unfinished.replace(target)
            sync_names(target.parent)


@contextlib.contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise OnnxpressError(f"Another run is writing {path}. Wait for it, or choose another name.") from None
    except BrokenPipeError:  # it comes from printing progress, not from writing the file
        raise
    except OSError as error:
        raise OnnxpressError(
            f"Cannot write {path}: {error.strerror or error}. {way_out(error)}, or write somewhere else."
        ) from error
