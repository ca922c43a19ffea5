"""A folder of images, labelled by the sub-folders that they lie in."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from onnxpress.errors import OnnxpressError
from onnxpress.samples.images import has_image_suffix
from onnxpress.samples.row import Row


def folder_rows(folder: Path, notes: list[str]) -> Iterator[Row]:
    images, others, first_other = 0, 0, ""
    for path in _files(folder):
        inside = path.relative_to(folder)
        if has_image_suffix(path):
            images += 1
            yield Row(str(folder), ("image", "label"), (inside, inside.parent.name))
        else:
            others, first_other = others + 1, first_other or inside.as_posix()
    if not images:
        raise OnnxpressError(f"There are no images in {folder}. Give a folder with JPEG, PNG or WebP files.")
    if others:
        notes.append(f"Skipped files that are not named like images: {others:,} (first: {first_other}).")


def _files(folder: Path) -> Iterator[Path]:
    """In the same order on every system."""
    visited: set[Path] = set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        real = Path(parent).resolve()
        if real in visited:  # A link leads back here.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(_is_visible, files)))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _raise(error: OSError) -> None:
    raise error
