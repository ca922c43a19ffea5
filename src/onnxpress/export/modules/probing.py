"""Probe a module by running it on changed copies of one example."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.padding import is_mask
from onnxpress.runtime.tensors import Runner, Tensors

Axis = tuple[str, int]  # an input, and which of its axes


@dataclass(frozen=True)
class Probe:
    run: Runner
    feed: Tensors

    def size(self, axis: Axis) -> int:
        return int(self.feed[axis[0]].shape[axis[1]])

    def failure(self) -> str | None:
        try:
            self.run(self.feed)
        except OnnxpressError as error:
            return str(error)
        return None

    def works(self) -> bool:
        return self.failure() is None

    def changed(self, arrays: Tensors) -> Probe:
        return Probe(self.run, {**self.feed, **arrays})

    def filled(self, name: str, value: float) -> Probe:
        return self.changed({name: np.full_like(self.feed[name], value)})

    def resized(self, axes: Collection[Axis], size: int) -> Probe:
        """Return a probe with `axes`, which are equally long, truncated or repeated to `size`."""
        feed, before = dict(self.feed), self.size(min(axes))
        for name, axis in axes:
            feed[name] = np.take(feed[name], np.arange(size), axis, mode="wrap")
        for name, array in feed.items():
            # An integer input may be an index into these axes, or their length, so it must stay in range.
            if array.dtype.kind in "iu" and not is_mask(name) and size < before and array.max() <= before:
                feed[name] = np.asarray(np.minimum(array, size if "len" in name else size - 1), array.dtype)
        return Probe(self.run, feed)
