"""The native loop that every thread of a job runs. It makes a schedule's kernel calls without returning to Python."""

from __future__ import annotations

import enum

from onnxpress.runtime.fused.kernels.code import I64, POINTER, Code, Pointer, Value, Variable
from onnxpress.runtime.fused.kernels.phases import Phases
from onnxpress.runtime.fused.kernels.vectors import smaller, where

MOST_ARGUMENTS = 64  # words
_FEWEST_ROWS = 8  # in a band. A linear layer would pad a shorter one, and so write into another thread's rows.


class Job(enum.IntEnum):
    """Indices into a job, the int64 array that describes one run. A kernel argument is a job word plus an offset."""

    ZERO = 0
    GROUP = enum.auto()  # the matrix that has a row for each token
    BAND = enum.auto()  # the first thread's scratch memory, which holds a band: a cache-sized run of rows
    BAND_BYTES = enum.auto()  # the stride between the threads' scratch memories
    BAND_ROWS = enum.auto()
    STAGES = enum.auto()  # the stage table, with one `Stage` record for each stage
    STAGE_COUNT = enum.auto()
    CALLS = enum.auto()  # the call table: function, argument count, and (base, offset, advance) for each argument
    TOKENS = enum.auto()
    SEQUENCES = enum.auto()
    SPANS = enum.auto()  # with the next two, as `attend` takes them
    KEY_ROWS = enum.auto()
    POSITIONS = enum.auto()
    PARTS = enum.auto()
    BOARD = enum.auto()
    COUNTERS = enum.auto()  # the index of the word at which the counters of `Phases` start
    GIVEN = enum.auto()  # the first of the words for `Given` arguments


class Stage(enum.IntEnum):
    """Indices into a stage's record. A stage is a run of row-independent kernel calls, or one attention call."""

    FIRST_WORD = 0  # the stage's offset in the call table
    CALL_COUNT = enum.auto()
    ROWS_EACH = enum.auto()  # rows per sequence, or 0 for one row per token
    IS_ATTENTION = enum.auto()


def drive(code: Code) -> None:
    job = code.words
    team = Phases(_pointer(job, Job.BOARD), job + job[Job.COUNTERS], job[Job.PARTS])
    arguments = Pointer(code.on_stack(f"[{3 + MOST_ARGUMENTS} x i64]"), I64)
    for number in code.loop(0, where(team.member < team.parts, job[Job.STAGE_COUNT], 0)):  # a spare thread leaves
        stage = _pointer(job, Job.STAGES) + number * len(Stage)
        each, is_attention = stage[Stage.ROWS_EACH], stage[Stage.IS_ATTENTION] > 0
        rows = where(each > 0, job[Job.SEQUENCES] * each, job[Job.TOKENS])
        # With few rows, the threads split each call between them. With many, each thread takes its own bands.
        together = is_attention | (rows <= job[Job.BAND_ROWS])
        calls_in_phase = where(together, code.number(1), stage[Stage.CALL_COUNT])
        memory = where(together & is_attention.equals(0), code.number(0), team.member) * job[Job.BAND_BYTES]
        shares = where(together, code.number(1), smaller(team.parts, rows // _FEWEST_ROWS))
        word = Variable(stage[Stage.FIRST_WORD])
        for _ in code.loop(0, stage[Stage.CALL_COUNT], calls_in_phase):
            first_word = word.get()

            def work(part: Value) -> None:
                share = where(together, code.number(0), part)
                first, stop = (rows * smaller(share + end, shares) // shares for end in (0, 1))
                bands = where(together, code.number(1), (stop - first + job[Job.BAND_ROWS] - 1) // job[Job.BAND_ROWS])
                for band in code.loop(0, bands):
                    top, bottom = (first + (stop - first) * (band + end) // bands for end in (0, 1))
                    at = Variable(first_word)
                    for _ in code.loop(0, calls_in_phase):
                        arguments[0], arguments[1] = bottom - top, where(together, part, 0)
                        arguments[2] = where(together, team.parts, 1)
                        at.set(_call(code, at.get(), arguments, top, memory))

            team.next(work)
            word.set(first_word + 2 + _pointer(job, Job.CALLS)[first_word + 1] * 3)


def _pointer(words: Pointer, index: Value | int) -> Pointer:
    return Pointer(words.of(POINTER)[index], I64)


def _call(code: Code, word: Value, arguments: Pointer, row: Value, memory: Value) -> Value:
    """Make the call that starts at `word`, for the band that starts at `row`. Returns where the next one starts."""
    call = _pointer(code.words, Job.CALLS) + word
    for number in code.loop(0, call[1]):
        base, offset, advance = (call[number * 3 + (2 + field)] for field in range(3))
        arguments[number + 3] = code.words[base] + offset + advance * row + where(base.equals(Job.BAND), memory, 0)
    code.do(f"call void {call.of(POINTER)[0].name}({arguments.address})")
    return word + 2 + call[1] * 3
