"""Images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxpress.samples.images import open_image
from onnxpress.samples.sample import Sample
from onnxpress.tasks.encoding.image import ImageEncoder
from onnxpress.tasks.feeding.feeder import Batch, Feeder

_MAX_IMAGES = 8


class ImageFeeder(Feeder):
    def __init__(self, encoder: ImageEncoder) -> None:
        self.encoder = encoder

    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        for start in range(0, len(samples), size := min(size, _MAX_IMAGES)):
            indices = range(start, min(start + size, len(samples)))
            pixels = [self.encoder.encode(open_image(samples[index].image or "")) for index in indices]
            yield Batch(indices, {"pixel_values": np.stack(pixels)}, [None] * len(indices))
