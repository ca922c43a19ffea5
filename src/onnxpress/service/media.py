"""Limit the decoded size of a request's files. A few kilobytes of PNG or FLAC can decode to gigabytes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import audio_seconds
from onnxpress.runtime.media.images import pixel_count
from onnxpress.runtime.sample import Kind
from onnxpress.service.limits import Limits
from onnxpress.service.refusals import RefusalError


def measured(files: Sequence[object], kind: Kind, limits: Limits) -> float:
    """Return the files' total pixels or seconds, without decoding them. A total over the limit refuses the request."""
    most, unit = (limits.max_pixels, "pixels") if kind is Kind.IMAGE else (limits.max_audio_seconds, "seconds of sound")
    total = 0.0
    for number, content in enumerate(files):
        assert isinstance(content, bytes)
        try:
            total += pixel_count(content) if kind is Kind.IMAGE else audio_seconds(content, most - total)
        except OnnxpressError as error:
            raise OnnxpressError(f"Input {number}: {error}" if len(files) > 1 else str(error)) from None
        if total > most:
            raise RefusalError(413, f"A request may hold at most {most:,} {unit}. Split it.")
    return total
