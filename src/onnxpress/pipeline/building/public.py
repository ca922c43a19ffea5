"""Remove the user's paths and data from a build's result, since bundles get committed and published."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from onnxpress.export.paths import HIDDEN, without_paths
from onnxpress.export.source import Source
from onnxpress.results import BuildResult, Check
from onnxpress.runtime.sample import OUR_ORIGINS

LOCAL_MODEL, OWN_SAMPLES = "local model", "the builder's own"
_CODE_LINE = re.compile(r" at [^:;,]+\.\w+:(\d+)")


def public_result(result: BuildResult, source: Source) -> BuildResult:
    """Return `result` without its notes, which quote rows, labels and files, and with no paths in its messages."""
    places = [result.bundle, *([source.run] if isinstance(source.run, Path) else [])]

    def checks(own: Sequence[Check]) -> tuple[Check, ...]:
        return tuple(dataclasses.replace(check, note=_public_text(check.note, places)) for check in own)

    return dataclasses.replace(
        result,
        bundle=Path(),
        source=LOCAL_MODEL if source.revision is None else result.source,
        files=tuple(
            dataclasses.replace(
                file,
                checks=checks(file.checks),
                notes=tuple(_public_text(note, places) for note in file.notes),
                fused=file.fused and dataclasses.replace(file.fused, checks=checks(file.fused.checks)),
                why_not_fused=_public_text(file.why_not_fused, places),
            )
            for file in result.files
        ),
        rewrites=tuple(dataclasses.replace(item, reason=_public_text(item.reason, places)) for item in result.rewrites),
        checks=checks(result.checks),
        library=_public_text(result.library, places),
        library_checks=checks(result.library_checks),
        samples=dataclasses.replace(result.samples, origin=public_origin(result.samples.origin)),
        notes=(),
    )


def public_origin(origin: str) -> str:
    return origin if origin in OUR_ORIGINS else OWN_SAMPLES


def _public_text(text: str, places: Sequence[Path]) -> str:
    """Hide the paths in `text`, and `places` even if relative or with spaces. A folder "out" spares the word "out"."""
    for place in places:
        for spelled in (str(place.resolve()), str(place.absolute()), str(place), place.name):
            rest = r"[/\\]\S*" if os.sep not in spelled and "." not in spelled else r"(?:[/\\]\S*|(?!\w))"
            if spelled.strip("."):
                text = re.sub(rf"(?<![\w/\\]){re.escape(spelled)}{rest}", HIDDEN, text)
    return _CODE_LINE.sub(r" at line \1", without_paths(text))
