"""Read a folder of images or recordings, labelled by sub-folder. A .txt file beside a recording is its transcript."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from onnxpress.data.formats.lines import read_lines
from onnxpress.data.rows import Row
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import has_audio_suffix
from onnxpress.runtime.media.images import has_image_suffix


def image_rows(folder: Path, notes: list[str]) -> Iterator[Row]:
    images, others, first_other = 0, 0, ""
    for path in _files(folder):
        inside = path.relative_to(folder)
        if has_image_suffix(path):
            images += 1
            yield Row(str(folder), ("image", "label"), (inside, inside.parent.name), file=inside)
        else:
            others, first_other = others + 1, first_other or inside.as_posix()
    if not images:
        raise OnnxpressError(f"There are no images in {folder}. Give a folder with JPEG, PNG or WebP files.")
    if others:
        notes.append(f"Skipped files that are not named like images: {others:,} (first: {first_other}).")


def recording_rows(folder: Path, notes: list[str]) -> Iterator[Row]:
    files = list(_files(folder))
    recordings = list(filter(has_audio_suffix, files))
    if not recordings:
        raise OnnxpressError(f"There are no recordings in {folder}. Give a folder with files such as WAV, MP3 or M4A.")
    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    used: set[Path | None] = set(recordings)
    for path in recordings:
        used.add(beside := texts.get(path.with_suffix("")))
        transcript = " ".join(map(str.strip, read_lines(beside, notes))) if beside else None
        inside = path.relative_to(folder)
        yield Row(str(folder), ("audio", "transcript", "label"), (inside, transcript, inside.parent.name), file=inside)
    if others := [path.relative_to(folder).as_posix() for path in files if path not in used]:
        notes.append(f"Skipped files that are not named like recordings: {len(others):,} (first: {others[0]}).")


def _files(folder: Path) -> Iterator[Path]:
    """Yield the visible files under `folder`, in the same order on every system."""
    visited: set[Path] = set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        real = Path(parent).resolve()
        if real in visited:  # A symbolic link leads to a folder that was already read.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(_is_visible, files)))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _raise(error: OSError) -> None:
    raise error
