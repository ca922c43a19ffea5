"""Plan a program's memory and call order, as the tables that the native driver reads.

A stage is a run of calls that rows go through in cache-sized bands. A value that only its own stage reads gets columns
of a per-thread band matrix. Any other value gets columns of the shared group matrix, which has a row for each token.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused.calls import Bias, Buffer, Given, KernelCall, Rows, as_word
from onnxpress.runtime.fused.fusion import Fused
from onnxpress.runtime.fused.kernels.attention import Heads, attend
from onnxpress.runtime.fused.kernels.driver import MOST_ARGUMENTS, Job
from onnxpress.runtime.fused.kernels.instruction_sets import InstructionSet
from onnxpress.runtime.fused.program import Pick
from onnxpress.runtime.fused.sizes import require

_LINE = memory.LINE_BYTES // 4
_MOST_COLUMNS = 1 << 20
Life = tuple[int, int]  # the numbers of the first and the last call during which a buffer holds its value


class Schedule:
    def __init__(self, fused: Fused, instructions: InstructionSet) -> None:
        self.fused = fused  # it holds the arrays whose addresses are in the tables
        stages = [list(calls) for _, calls in itertools.groupby(fused.calls, _stage_key)]
        lives, self._in_band = _lives(fused, stages)
        band, self.band_width = _placed({buffer: life for buffer, life in lives.items() if buffer in self._in_band})
        group, self.group_width = _placed({buffer: life for buffer, life in lives.items() if buffer not in band})
        require(self.band_width + self.group_width <= _MOST_COLUMNS, "it holds too many values at once")
        self._columns = band | group
        self.most_rows_each = max((buffer.rows_each for buffer in lives), default=0)
        self.heads = {item for call in fused.calls for item in call.arguments if isinstance(item, Heads)}
        self.given: dict[Pick | Bias, int] = {}  # the index of the job word that holds each run-time argument
        words, records = list[int](), list[tuple[int, ...]]()
        for calls in stages:
            is_attention = calls[0].kernel is attend
            records.append((len(words), len(calls), 1 if is_attention else calls[0].out.buffer.rows_each, is_attention))
            for call in calls:
                arguments = [word for item in call.passed for word in self._words(item)]
                assert len(arguments) <= MOST_ARGUMENTS
                words += [call.function(instructions), len(arguments), *itertools.chain(*arguments)]
        self.stage_count = len(records)
        self.stages, self.calls = (memory.for_kernel(np.array(table, np.int64), np.int64) for table in (records, words))

    def columns(self, rows: Rows) -> slice:
        start = self._columns[rows.buffer] + rows.start
        return slice(start, start + rows.width)

    def _words(self, item: object) -> Iterator[tuple[int, int, int]]:
        """Encode an argument as (base, offset, advance) words. The kernel gets `job[base] + offset + advance * row`."""
        if isinstance(item, Rows):
            base, width = (Job.BAND, self.band_width) if item.buffer in self._in_band else (Job.GROUP, self.group_width)
            yield base, 4 * self.columns(item).start, 4 * width * (base is Job.GROUP and not item.is_whole)
            yield Job.ZERO, width, 0
        elif isinstance(item, Given) and isinstance(item.what, Job):
            yield item.what, 0, 0
        elif isinstance(item, Given) and not isinstance(item.what, Job):
            word = self.given.setdefault(item.what, Job.GIVEN + 2 * len(self.given))
            yield word + (not item.dtype), 0, item.bytes_each
        else:
            assert isinstance(item, np.ndarray | int | float)
            yield Job.ZERO, memory.address(item) if isinstance(item, np.ndarray) else as_word(item), 0


def _stage_key(call: KernelCall) -> object:
    return call if call.kernel is attend else call.out.buffer.rows_each


def _lives(fused: Fused, stages: Sequence[Sequence[KernelCall]]) -> tuple[dict[Buffer, Life], set[Buffer]]:
    """Return each buffer's live range, and the set of buffers that only their own stage uses."""
    lives = {rows.buffer: (-1, -1) for _, rows in fused.inputs}
    in_band, number = set[Buffer](), 0
    for calls in stages:
        end, own = number + len(calls), {call.out.buffer for call in calls if call.kernel is not attend}
        in_band |= own
        for call in calls:
            for rows in (item for item in call.passed if isinstance(item, Rows)):
                # Any band may read any row of a whole matrix, so that must last until the stage's end.
                first, last = lives.get(rows.buffer, (number, number))
                lives[rows.buffer] = first, max(last, end if rows.is_whole else number)
                in_band -= {rows.buffer} - own
            number += 1
    for _, rows in fused.outputs:
        lives[rows.buffer] = lives[rows.buffer][0], number
        in_band.discard(rows.buffer)
    return lives, in_band


def _placed(lives: Mapping[Buffer, Life]) -> tuple[dict[Buffer, int], int]:
    """Allocate columns to the buffers by first fit. Returns each buffer's first column, and the matrix's width."""
    columns, alive = dict[Buffer, int](), list[Buffer]()
    for buffer, (first, _) in lives.items():
        alive, column = sorted((other for other in alive if lives[other][1] >= first), key=columns.__getitem__), 0
        for other in alive:
            if column + buffer.columns > columns[other]:
                column = max(column, columns[other] + other.columns)
        columns[buffer] = column
        alive.append(buffer)
    width = max((column + buffer.columns for buffer, column in columns.items()), default=0)
    # With an odd number of cache lines in a row, the rows of a tile fall into different sets of the cache.
    return columns, (-(-width // _LINE) | 1) * _LINE
