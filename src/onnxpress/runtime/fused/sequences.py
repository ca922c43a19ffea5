"""Map rows to sequences, and split a batch into groups of sequences that go through a program together.

Every index that a kernel uses is made here, from masks or from numbers that are bounds-checked first.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.kernels.attention import HIDDEN
from onnxpress.runtime.fused.kernels.formulas import LOG2_E
from onnxpress.runtime.fused.sizes import MOST_REACH, require
from onnxpress.runtime.tensors import Array, Tensors


@dataclass(frozen=True)
class Group:
    """Consecutive sequences that run together. Row indices are local to the group; see `kernels.attention.attend`."""

    sequences: range
    tokens: range
    length: int  # the batch's padded sequence length
    spans: Array
    key_rows: Array
    positions: Array

    def rows(self, rows_each: int) -> range:
        """Return this group's rows in a matrix of the whole batch."""
        return range(self.sequences.start * rows_each, self.sequences.stop * rows_each) if rows_each else self.tokens

    @functools.cached_property
    def most_keys(self) -> int:
        return int(self.spans[:, 3].max())

    @functools.cached_property
    def addresses(self) -> tuple[int, ...]:
        return tuple(map(memory.address, (self.spans, self.key_rows, self.positions)))

    def picked(self, pick: p.Pick, values: Tensors) -> list[int]:
        if pick.name:
            own = self.rows(pick.rows_each)
            rows = [int(row) - self.tokens.start for row in values[pick.name].ravel()[own.start : own.stop].tolist()]
        else:
            require(-self.length <= min(pick.positions) <= max(pick.positions) < self.length, "it is too short")
            rows = [first + place % self.length for first in self.spans[:, 0].tolist() for place in pick.positions]
        is_whole = len(rows) == len(self.sequences) * pick.rows_each
        require(is_whole and 0 <= min(rows) <= max(rows) < len(self.tokens), "a token that it reads is not there")
        return rows

    def bias(self, whole: Array, rows_each: int) -> Array:
        """Lay out this group's attention bias for the kernel. `whole` broadcasts to [batch, heads, queries, length]."""
        require(whole.ndim == 4 and whole.size > 0, "a bias does not have four axes")
        parts = []
        for sequence, (first, count, first_key, keys) in zip(self.sequences, self.spans.tolist(), strict=True):
            own = whole[sequence if len(whole) > 1 else 0]
            own = np.broadcast_to(own, (len(own), rows_each or self.length, self.length))
            own = own if rows_each else _at(own, self.positions[first : first + count], 1)
            parts.append(_at(own, self.positions[self.key_rows[first_key : first_key + keys]], 2).swapaxes(1, 2))
        bias = memory.for_kernel(np.concatenate(parts, axis=None), np.float32)
        return np.multiply(np.maximum(bias, HIDDEN / LOG2_E, out=bias), LOG2_E, out=bias)


def _at(array: Array, positions: Array, axis: int) -> Array:
    is_start = np.array_equal(positions, np.arange(len(positions)))  # a mask without holes needs no copy
    return array[(slice(None),) * axis + (slice(len(positions)),)] if is_start else array.take(positions, axis)


def groups_of(tokens: p.Tokens, values: Tensors, most_tokens: int) -> list[Group]:
    """Split a batch into groups of about `most_tokens` tokens or fewer. A batch with shared prefixes stays whole."""
    if tokens.is_packed:
        kept = np.asarray(values[tokens.kept], bool)
    else:
        batch, length = map(int, values[tokens.kept])
        require(batch * length < MOST_REACH, "it has too many tokens")
        kept = np.ones((batch, length), bool)
    real = np.broadcast_to(np.asarray(values[tokens.real], bool), kept.shape) if tokens.real else kept
    require(kept.ndim == 2 and 0 < kept.size < MOST_REACH, "it has no tokens")
    if tokens.is_packed:  # padding that is kept only for its outputs comes before a sequence's keys
        sequences, is_key, positions = np.nonzero(np.stack([kept & ~real, kept & real], 1))
    else:  # a fully masked sequence attends to every key, as it would under an additive mask
        (sequences, positions), is_key = np.nonzero(kept), (real | ~real.any(1, keepdims=True)).reshape(-1)
    key_rows = np.flatnonzero(is_key)
    key_starts = np.searchsorted(sequences[key_rows], np.arange(len(kept) + 1))
    if tokens.distinct:
        distinct, stand_ins = (np.asarray(values[name], np.int64) for name in (tokens.distinct, tokens.stand_ins))
        is_whole = (
            distinct.ndim == 1 and stand_ins.shape == sequences.shape and (np.diff(distinct, prepend=-1) > 0).all()
        )
        require(bool(is_whole) and 0 <= stand_ins.min() <= stand_ins.max() < len(distinct), "its rows do not match")
        sequences, positions, key_rows = sequences[distinct], positions[distinct], stand_ins[key_rows]
    starts = np.searchsorted(sequences, np.arange(len(kept) + 1))
    # A sequence that repeats another's first tokens reads that one's rows, so those stay in one group.
    count = 1 if tokens.distinct else -(-len(sequences) // most_tokens)
    cuts = np.searchsorted(starts[:-1] + starts[1:], np.arange(1, count) * 2 * len(sequences) // max(count, 1))
    spans = np.stack([starts[:-1], np.diff(starts), key_starts[:-1], np.diff(key_starts)], 1)
    spans = memory.for_kernel(spans, np.int64)[: spans.size].reshape(spans.shape)
    key_rows, positions, groups = memory.for_kernel(key_rows, np.int64), memory.for_kernel(positions, np.int32), []
    starts, key_starts = starts.tolist(), key_starts.tolist()
    for first, stop in itertools.pairwise(sorted({0, *cuts.tolist(), len(kept)})):
        own, own_keys = spans[first:stop], key_rows[key_starts[first] : key_starts[stop]]
        own -= starts[first], 0, key_starts[first], 0
        own_keys -= starts[first]
        rows = range(starts[first], starts[stop])
        groups.append(Group(range(first, stop), rows, kept.shape[1], own, own_keys, positions[rows.start :]))
    return groups
