"""Download weights one file at a time, so that Ctrl-C stops at once and a killed download is cleaned up later.

`snapshot_download` uses threads, and on an interruption waits for each to finish its file.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]


def listed_files(model: str, snapshot: Path) -> list[str]:
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(model, revision=snapshot.name)]
    except hub_errors.CachedRepoTreeNotFoundError:
        return []


def download_one_by_one(model: str, snapshot: Path, wanted: list[str], unwanted: list[str]) -> None:
    """Download files into `snapshot`, a commit's folder in the cache. Do nothing if the cache has no file list."""
    for name in filter_repo_objects(listed_files(model, snapshot), allow_patterns=wanted, ignore_patterns=unwanted):
        if not (snapshot / name).exists():
            with _clearing_partial_copies(snapshot.parent.parent):
                huggingface_hub.hf_hub_download(model, name, revision=snapshot.name)


@contextlib.contextmanager
def _clearing_partial_copies(repository: Path) -> Iterator[None]:
    """Delete the partial files of an earlier, killed download, which the Hub's client neither resumes nor removes."""
    locks = repository.parent / ".locks" / repository.name
    locks.mkdir(parents=True, exist_ok=True)
    mark = locks / "onnxpress-downloading"  # left behind only if one of our downloads was killed
    for partial in (repository / "blobs").glob("*.incomplete") if mark.exists() else ():
        # Whoever is downloading a blob holds the client's lock on it.
        lock = filelock.FileLock(locks / f"{partial.name.partition('.')[0]}.lock", timeout=0)
        with contextlib.suppress(OSError), lock:
            if partial.stat().st_mtime >= mark.stat().st_mtime:
                partial.unlink()
    mark.unlink(missing_ok=True)  # in a shared cache it may be another user's, whose time we cannot set
    mark.touch()
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)
