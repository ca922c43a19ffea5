"""A graph's own inputs: each sample is a whole batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.samples.sample import Sample
from onnxpress.tasks.feeding.feeder import Batch, Feeder
from onnxpress.tasks.padding import Paddings, at_real_tokens
from onnxpress.tasks.task import Tensors


class ArrayFeeder(Feeder):
    def __init__(self, paddings: Paddings | None = None) -> None:
        self._paddings = paddings

    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        return (Batch([index], sample.feed or {}, [None]) for index, sample in enumerate(samples))

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        """The outputs that are numbers, in the order of their names."""
        numbers = {
            name: at_real_tokens(array, batch.feed, self._paddings)
            for name, array in sorted(outputs.items())
            if isinstance(array, np.ndarray) and array.dtype.kind in "fiub"
        }
        if not numbers:
            raise OnnxpressError(
                f"None of the outputs {', '.join(outputs)} is an array of numbers, so nothing can be measured. "
                "Export the model with plain tensors as outputs, or use `onnxpress quantize`."
            )
        return numbers
