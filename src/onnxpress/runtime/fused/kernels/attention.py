"""The attention kernel. It runs one head of one sequence at a time, in int16 with dynamic quantization scales.

Scores are laid out with a key in each row and a query in each lane, so the softmax needs no sum across lanes. Keys are
taken in blocks, as in FlashAttention, so memory is linear in the sequence length.

A head's queries share one scale, as do its keys and its values. Under a causal or sliding-window mask (a "reach"), each
token has its own scales, so its result does not depend on tokens that it cannot see, and sequences can share a prefix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnxpress.runtime.fused.kernels.code import F32, I16, I32, Code, Matrix, Pointer, Value, Variable
from onnxpress.runtime.fused.kernels.formulas import LOG2_E
from onnxpress.runtime.fused.kernels.instruction_sets import MOST_LANES
from onnxpress.runtime.fused.kernels.share import Share
from onnxpress.runtime.fused.kernels.tile import dot, tile
from onnxpress.runtime.fused.kernels.vectors import (
    ROUGH_POWER,
    across,
    combined,
    exp2,
    larger,
    magnitude,
    nearest,
    paired,
    smaller,
    transposed,
    where,
)

HIDDEN = -1e30  # the score of a masked key
SPAN_WORDS = 4  # for each sequence: its first token's row, its tokens, its first key's number, and its keys
_KEY_BLOCK, _KEY_TILE = 128, 8
# A block's weights stay below 2 ** 13 and its values within 2 ** 11, so that 128 products fit in an int32.
_WEIGHT_BITS, _VALUE_BITS, _VALUE_REACH = 13.0, 11, 2047.0
_LEAST = 1e-15  # the floor on a head's largest magnitude, so that the product of two scale factors stays finite


@dataclass(frozen=True)
class Heads:
    """The compile-time parameters of an attention kernel."""

    size: int
    value_size: int
    has_bias: bool
    has_reach: bool  # a query sees only keys within some distance before and after it; there is no bias then


def scratch_floats(heads: Heads, keys: int) -> int:
    size, value_size = (-(-own // (2 * MOST_LANES)) * 2 * MOST_LANES for own in (heads.size, heads.value_size))
    return MOST_LANES * (size // 2 + value_size + _KEY_BLOCK + 4) + (keys + _KEY_TILE) * ((size + value_size) // 2 + 3)


def attend(
    share: Share,
    heads: Heads,
    out: Matrix,
    projections: tuple[Matrix, Matrix, Matrix],
    tokens: tuple[Pointer, Pointer, Pointer, Value],
    mask: tuple[Pointer, Value, Value, Value],
    count: Value,
    group: Value,
    scale: Value,
    scratch: Pointer,
) -> None:
    """Compute attention for `share.rows` sequences and `count` heads. Each `group` of heads shares keys and values.

    `tokens` has the sequences' spans, each key's row, each row's position, and the number of queries in a sequence,
    which is 0 if the tokens are the queries. `mask` has the bias, its number of heads, and how far a query sees before
    and after itself. Each sequence's bias is [heads, keys, queries], already multiplied by log2(e).
    """
    code, (query, key, value), (spans, key_rows, positions, each) = share.code, projections, tokens
    bias, bias_heads, before, after = mask
    all_keys, bias_at = (
        spans[share.rows * SPAN_WORDS - 2] + spans[share.rows * SPAN_WORDS - 1],
        Variable(code.number(0)),
    )
    for sequence in code.loop(0, share.rows):
        first, length, first_key, keys = (spans[sequence * SPAN_WORDS + word] for word in range(SPAN_WORDS))
        first, queries = where(each > 0, sequence * each, first), where(each > 0, each, length)
        rows = key_rows + first_key
        for head in code.loop(0, count):
            # Balance the threads by key count: lay all heads end to end, and take those that start in this part.
            beyond = (first_key * count + head * keys) * share.parts - share.part * (work := all_keys * count + 1)
            with code.when((beyond >= 0) & (beyond < work) & (queries > 0)):
                own = _Head(code, heads, scratch, keys)
                q = Matrix(query[first] + head * heads.size, query.stride)
                k, v = key.start + head // group * heads.size, value.start + head // group * heads.value_size
                own.pack(lambda n: Matrix(k, key.stride)[rows[n]], lambda n: Matrix(v, value.stride)[rows[n]])
                own_bias = Matrix(bias + (bias_at.get() + head % bias_heads * keys * queries), queries)
                reach = _Reach(positions + first, lambda n: positions[rows[n]], before, after)
                own.attend(Matrix(out[first] + head * heads.value_size, out.stride), q, queries, scale, own_bias, reach)
        bias_at.set(bias_at.get() + bias_heads * keys * queries)


@dataclass(frozen=True)
class _Reach:
    queries: Pointer  # their positions
    key: Callable[[Value], Value]  # a key's position by its number; positions never decrease
    before: Value
    after: Value


class _Head:
    """Emits the attention of one head of one sequence, using the thread's scratch memory."""

    def __init__(self, code: Code, heads: Heads, scratch: Pointer, keys: Value) -> None:
        self._code, self._heads, self._keys, lanes = code, heads, keys, code.lanes
        self._pairs = -(-heads.size // (2 * lanes)) * lanes  # of int16, in a key or a query
        self._value_width = -(-heads.value_size // lanes) * lanes
        self._reach = min(32767.0, (2**31 / heads.size) ** 0.5 - 2)  # so that a score fits in an int32
        self._queries = scratch.of(I32)  # [pair, query]
        self._sums = scratch + self._pairs * lanes  # [query, column]
        self._scores = self._sums + lanes * self._value_width  # [key of the block, query]
        self._factors = self._scores + _KEY_BLOCK * lanes  # [4, query]
        self._packed_keys = self._factors.of(I32) + 4 * lanes  # [key, pair]
        self._values = self._packed_keys + (keys + _KEY_TILE) * self._pairs  # [pair of keys, column]
        # For each key: its quantization step, the reciprocal of its value's step, and log2 of its value's step.
        self._scales = Matrix(self._values.of(F32) + (keys + 1) // 2 * self._value_width, code.number(3))

    def pack(self, key: Callable[[Value], Pointer], value: Callable[[Value], Pointer]) -> None:
        code, heads, keys = self._code, self._heads, self._keys
        if heads.has_reach:
            for number in code.loop(0, keys):
                self._scale_alone(number, key(number), value(number))
        else:
            tops = self._largest(keys, (key, heads.size), (value, heads.value_size))
            self._key_factor, self._value_factor = self._reach / tops[0], _VALUE_REACH / tops[1]
        for number in code.loop(0, keys):
            factor = 1.0 / self._scales[number][0] if heads.has_reach else self._key_factor
            for column, pairs in self._in_pairs(key(number), factor):
                self._packed_keys[number * self._pairs + column] = pairs
        for pair in code.loop(0, (keys + 1) // 2):
            both = []
            for own in (pair * 2, smaller(pair * 2 + 1, keys - 1)):
                factor = self._scales[own][1] if heads.has_reach else self._value_factor
                both.append([vector * factor for vector in self._vectors(value(own), heads.value_size)])
            for vector, (even, odd) in enumerate(zip(*both, strict=True)):
                self._values[pair * self._value_width + vector * code.lanes] = paired(even, odd)

    def attend(self, out: Matrix, query: Matrix, count: Value, scale: Value, bias: Matrix, reach: _Reach) -> None:
        code, heads, lanes = self._code, self._heads, self._code.lanes
        factor = None if heads.has_reach else self._reach / self._largest(count, (query.__getitem__, heads.size))[0]
        for first in code.loop(0, count, lanes):
            real = smaller(count - first, lanes)
            self._pack_queries(Matrix(query[first], query.stride), real, factor)
            to_log2 = (
                scale * LOG2_E / (self._factors.vector(3 * lanes) if factor is None else factor * self._key_factor)
            )
            start, stop, masked = self._visible(reach, first, real, to_log2, Matrix(bias.start + first, bias.stride))
            for place in range(0, lanes * self._value_width, lanes):
                self._sums[place] = code.vector(0.0)
            top, mass = Variable(code.vector(HIDDEN)), Variable(code.vector(0.0))
            for block in code.loop(start, stop, _KEY_BLOCK):
                size = smaller(stop - block, _KEY_BLOCK)
                highest, unit = self._score(block, size, masked), code.constant(1, F32) if masked else to_log2
                own_mass = self._weigh(block, size, highest, unit)
                new_top = larger(top.get(), own_top := highest * unit)
                old, new = exp2(top.get() - new_top), exp2(own_top - new_top)
                top.set(new_top)
                mass.set(mass.get() * old + own_mass * new)
                self._factors[0], self._factors[lanes] = old, new
                self._mix(block, size, real)
            sees_a_key = top.get() > HIDDEN if heads.has_reach else mass.get() > 0.0
            self._factors[2 * lanes] = where(sees_a_key, 1.0 / mass.get(), 0.0)
            for lane in code.loop(0, real):
                self._write(out[first + lane], self._sums + lane * self._value_width, self._factors[2 * lanes + lane])

    def _scale_alone(self, number: Value, key: Pointer, value: Pointer) -> None:
        """Set one token's scales. The value's step is a power of two, whose log is added to the key's scores."""
        exponent = (self._largest_in(value, self._heads.value_size).bits(I32) >> 23) - (127 + _VALUE_BITS - 1)
        self._scales[number][0] = self._largest_in(key, self._heads.size) / self._reach
        self._scales[number][1], self._scales[number][2] = ((127 - exponent) << 23).bits(F32), exponent.to(F32)

    def _largest_in(self, row: Pointer, size: int) -> Value:
        return larger(across(combined([*map(magnitude, self._vectors(row, size))], larger), larger), _LEAST)

    def _vectors(self, row: Pointer, size: int) -> list[Value]:
        """Load a row as vectors, with zeros in the lanes beyond `size`."""
        code = self._code
        vectors = [row.vector(column) for column in range(0, size, code.lanes)]
        if rest := size % code.lanes:
            vectors[-1] = where(code.lane_numbers() < rest, vectors[-1], 0.0)
        return vectors

    def _largest(self, count: Value, *matrices: tuple[Callable[[Value], Pointer], int]) -> list[Value]:
        """Return the largest magnitude in each matrix. A matrix is given as (function from index to row, width)."""
        tops = [Variable(self._code.vector(_LEAST)) for _ in matrices]
        for number in self._code.loop(0, count):
            for top, (row, size) in zip(tops, matrices, strict=True):
                top.set(larger(combined([*map(magnitude, self._vectors(row(number), size))], larger), top.get()))
        return [across(top.get(), larger) for top in tops]

    def _in_pairs(self, row: Pointer, factor: Value) -> Iterator[tuple[int, Value]]:
        """Quantize a row to int16 pairs. Any two columns can share a lane, if queries and keys pair the same ones."""
        vectors = [*(vector * factor for vector in self._vectors(row, self._heads.size)), self._code.vector(0.0)]
        for number in range(self._pairs // self._code.lanes):
            yield number * self._code.lanes, paired(*vectors[2 * number : 2 * number + 2])

    def _pack_queries(self, query: Matrix, real: Value, shared: Value | None) -> None:
        """Quantize and transpose `real` queries, one per lane. Other lanes keep stale data, which is never stored."""
        lanes = self._code.lanes
        for lane in self._code.loop(0, real):
            factor = self._reach / self._largest_in(query[lane], self._heads.size) if shared is None else shared
            self._factors[3 * lanes + lane] = factor
            for column, pairs in self._in_pairs(query[lane], factor):
                self._queries[(lane + column) * lanes] = pairs
        for square in self._code.loop(0, self._pairs * lanes, lanes * lanes):
            rows = [self._queries.vector(square + row * lanes) for row in range(lanes)]
            for row, vector in enumerate(transposed(rows)):
                self._queries[square + row * lanes] = vector

    def _visible(
        self, reach: _Reach, first: Value, real: Value, to_log2: Value, bias: Matrix
    ) -> tuple[Value, Value, Callable[[Value, Value], Value] | None]:
        """Return (start, stop, mask function or None) for the keys that these queries may see."""
        code, heads, start, stop = self._code, self._heads, self._code.number(0), self._keys
        if heads.has_reach:
            own = reach.queries.vector(first)
            own = where(code.lane_numbers() < real.to(I32), own, reach.queries[first])
            earliest, latest = own - reach.before.to(I32), own + reach.after.to(I32)
            start = self._keys_before(reach, across(earliest, smaller)) // 2 * 2
            stop = self._keys_before(reach, across(latest, larger) + 1)

        def masked(key: Value, scores: Value) -> Value:
            if not heads.has_reach:
                return scores * to_log2 + bias[key].vector()
            scores = scores * to_log2 * self._scales[key][0] + self._scales[key][2]
            return where((earliest <= reach.key(key)) & (latest >= reach.key(key)), scores, HIDDEN)

        return start, stop, masked if heads.has_bias or heads.has_reach else None

    def _keys_before(self, reach: _Reach, position: Value) -> Value:
        low, high = Variable(self._code.number(0)), Variable(self._keys)
        with self._code.as_long_as(lambda: low.get() < high.get()):
            middle = (low.get() + high.get()) // 2
            is_before = reach.key(middle) < position
            low.set(where(is_before, middle + 1, low.get()))
            high.set(where(is_before, high.get(), middle))
        return low.get()

    def _score(self, block: Value, size: Value, masked: Callable[[Value, Value], Value] | None) -> Value:
        """Fill in a block's scores, and return each query's highest."""
        code, highest = self._code, Variable(self._code.vector(HIDDEN))
        for first in code.loop(0, size, _KEY_TILE):
            # The last tile repeats the block's last key, which leaves the highest score as it is.
            keys = [block + smaller(first + row, size - 1) for row in range(_KEY_TILE)]
            starts = [self._packed_keys + key * self._pairs for key in keys]
            sums = tile(
                code,
                I16,
                (_KEY_TILE, 1),
                self._pairs,
                lambda step, row: starts[row][step],
                lambda step, _: self._queries.vector(step * code.lanes),
            )
            scores = [
                masked(key, own.to(F32)) if masked else own.to(F32) for key, (own,) in zip(keys, sums, strict=True)
            ]
            for row, own in enumerate(scores):
                self._scores[(first + row) * code.lanes] = own
            highest.set(larger(combined(scores, larger), highest.get()))
        return highest.get()

    def _weigh(self, block: Value, size: Value, highest: Value, unit: Value) -> Value:
        """Replace the scores with int16 softmax weights, two keys to a row. Returns the block's scaled denominator."""
        code, has_reach = self._code, self._heads.has_reach
        mass = Variable(code.vector(0.0 if has_reach else 0))
        for pair in code.loop(0, (size + 1) // 2):
            scores = (self._scores.vector((pair * 2 + odd) * code.lanes) for odd in (0, 1))
            even, odd = (exp2((own - highest) * unit + _WEIGHT_BITS, ROUGH_POWER) for own in scores)
            odd = where(pair * 2 + 1 < size, odd, 0.0)
            self._scores.of(I32)[pair * code.lanes] = weights = nearest(even) | (nearest(odd) << 16)
            if has_reach:
                factors = [self._scales[smaller(block + pair * 2 + own, self._keys - 1)][1] for own in (0, 1)]
                mass.set(mass.get() + (even * factors[0] + odd * factors[1]))
            else:
                mass.set(dot(I16, mass.get(), weights, code.vector(0x10001)))
        return mass.get() if has_reach else mass.get().to(F32) * self._value_factor

    def _mix(self, block: Value, size: Value, real: Value) -> None:
        """Add the block's weighted values to the sums of the blocks before it."""
        code, lanes, width = self._code, self._code.lanes, self._value_width
        vectors = max(n for n in range(1, code.instructions.tile_vectors + 1) if width // lanes % n == 0)
        rows = min(lanes, 8 if 8 * vectors <= code.instructions.tile_rows * code.instructions.tile_vectors else 4)
        for column in code.loop(0, width, vectors * lanes):
            values = self._values + (block // 2 * width + column)
            for first in code.loop(0, real, rows):
                weights = self._scores.of(I32) + first
                sums = tile(
                    code,
                    I16,
                    (rows, vectors),
                    (size + 1) // 2,
                    lambda step, row: weights[step * lanes + row],
                    lambda step, vector: values.vector(step * width + vector * lanes),
                )
                for row, own in enumerate(sums):
                    old, new = self._factors[first + row], self._factors[lanes + first + row]
                    for vector, total in enumerate(own):
                        place = self._sums + ((first + row) * width + column + vector * lanes)
                        place[0] = place.vector() * old + total.to(F32) * new

    def _write(self, out: Pointer, sums: Pointer, factor: Value) -> None:
        code, size = self._code, self._heads.value_size
        for column in range(0, size, code.lanes):
            result = sums.vector(column) * factor
            if size - column >= code.lanes:
                out[column] = result
            else:  # the columns beyond are the next head's, which another thread may have written
                (out + column).store_where(code.lane_numbers() < size - column, result)
