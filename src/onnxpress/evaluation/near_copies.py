"""Drop duplicate and near-duplicate samples, which would leak between the splits and inflate the test scores."""

from __future__ import annotations

import hashlib
import itertools
import re
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from onnxpress.runtime.media.audio import open_audio
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array

_LEAST_OVERLAP = 0.6  # the Jaccard index from which two sets of features are near-copies
# MinHash with locality-sensitive bands: two sets with that overlap share a band 98 times in 100.
_BANDS, _BAND_ROWS = 16, 3
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**63, _BANDS * _BAND_ROWS, np.uint64) * 2 + 1
_MOST_COMPARED = 20  # in each band, so that time stays linear where many samples share a band
_WORD = re.compile(r"[\u0e00-\u109f\u2e80-\u9fff]|\w+|\S")  # scripts without spaces go by characters
_THUMBNAIL, _LOUDNESS_FRAMES = (17, 16), 257


@dataclass(frozen=True)
class _Features:
    content: frozenset[int]
    query: frozenset[int] = frozenset([0])

    def is_near(self, other: _Features) -> bool:
        pairs = ((self.content, other.content), (self.query, other.query))
        return all(len(left & right) >= _LEAST_OVERLAP * len(left | right) for left, right in pairs)


def distinct_samples(samples: Sequence[Sample]) -> list[Sample]:
    kept, buckets = [], dict[Hashable, list[_Features]]()
    for sample in samples:
        features = _features(sample)
        own = [buckets.setdefault(band, []) for band in _bands(features.content)]
        if not any(features.is_near(other) for bucket in own for other in bucket[-_MOST_COMPARED:]):
            kept.append(sample)
            for bucket in own:
                bucket.append(features)
    return kept


def _features(sample: Sample) -> _Features:
    if sample.image is not None:
        thumbnail = open_image(sample.image).convert("L").resize(_THUMBNAIL, Image.Resampling.BOX)
        return _Features(_slopes(np.asarray(thumbnail, np.int16)))
    if sample.audio is not None:
        frames = np.array_split(np.abs(open_audio(sample.audio).waveform), _LOUDNESS_FRAMES)
        return _Features(_slopes(np.array([frame.sum() / max(len(frame), 1) for frame in frames])))
    if sample.feed is not None:  # nothing says which arrays are alike, so only exact copies count
        digest = hashlib.sha256(b"".join(sample.feed[name].tobytes() for name in sorted(sample.feed))).digest()
        return _Features(frozenset([int.from_bytes(digest[:8])]))
    if sample.text_pair is None:
        return _Features(_shingles(sample.text or ""))
    return _Features(_shingles(sample.text_pair), _shingles(sample.text or ""))


def _shingles(text: str) -> frozenset[int]:
    """Hash the text's case-folded words and word bigrams."""
    words = _WORD.findall(text.casefold()) or [""]
    shingles = (*words, *map(" ".join, itertools.pairwise(words)))
    return frozenset(zlib.crc32(shingle.encode(errors="replace")) for shingle in shingles)


def _slopes(values: Array) -> frozenset[int]:
    """Return a difference hash: where the values rise and fall, which resizing, compression and gain leave alone."""
    rises = (np.diff(values) > 0).reshape(-1, 4)
    return frozenset(zlib.crc32(bytes([place, *group])) for place, group in enumerate(rises.tolist()))


def _bands(features: frozenset[int]) -> list[Hashable]:
    hashes = (np.fromiter(features, np.uint64)[:, None] * _MULTIPLIERS).min(0)
    return [(band, row.tobytes()) for band, row in enumerate(hashes.reshape(_BANDS, -1))]
