"""The per-user cache folder. Everything in it can be recomputed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

CACHE_VARIABLE = "ONNXPRESS_CACHE"
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser()
    usual = {"win32": os.environ.get("LOCALAPPDATA", ""), "darwin": "~/Library/Caches"}
    return Path(usual.get(sys.platform) or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "onnxpress"


def recall(key: str) -> bytes | None:
    """Return the bytes cached under `key`, or None. Entries may be code, so damaged or foreign files are ignored."""
    try:
        with _entry(key).open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read()
    except (OSError, RuntimeError):  # RuntimeError means that there is no home folder
        return None
    is_own = not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
    digest, kept = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return kept if is_own and digest == _digest(key, kept) else None


def keep(key: str, content: bytes) -> None:
    """Cache `content` under `key`. A failed write is ignored, since it costs only time."""
    with contextlib.suppress(OSError, RuntimeError):
        (path := _entry(key)).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (new := Path(scratch, "new")).touch(0o600)
            new.write_bytes(_digest(key, content) + content)
            new.replace(path)


def _entry(key: str) -> Path:
    return cache_folder() / "fused" / hashlib.sha256(key.encode()).hexdigest()


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
