"""The function that every thread of a team runs: it goes through a table of kernel calls without returning to Python.

Work comes in phases, each cut into one part for each thread. A thread claims its own part, then any that is still
unclaimed, and waits until all are done. So nobody waits for a thread that has not come, and one thread can do it all.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

from onnxpress.runtime.fused.kernels.code import BOOL, I64, POINTER, Code, Pointer, Value, Variable
from onnxpress.runtime.fused.kernels.vectors import larger, smaller, where

MOST_ARGUMENTS = 64  # words
LINE_WORDS = 8  # each counter has a cache line of its own
_FEWEST_ROWS = 8  # in a band. A linear layer computes beyond a shorter one, into rows that would be another thread's.
_SPINS = 500  # before a waiting thread starts to offer its core to others


class Job(enum.IntEnum):
    """The first words of a job. An argument of a kernel is one of a job's words, plus an offset."""

    ZERO = 0
    GROUP = enum.auto()  # the matrix that has a row for each token
    BAND = enum.auto()  # the first thread's own memory
    BAND_BYTES = enum.auto()  # from one thread's own memory to the next
    BAND_ROWS = enum.auto()
    STAGES = enum.auto()  # for each, the words of `Stage`
    STAGE_COUNT = enum.auto()
    CALLS = enum.auto()  # for each: its function, its number of arguments, and their word, offset and bytes for a row
    TOKENS = enum.auto()
    SEQUENCES = enum.auto()
    SPANS = enum.auto()  # with the next two, as `attend` takes them
    KEY_ROWS = enum.auto()
    POSITIONS = enum.auto()
    PARTS = enum.auto()
    YIELD = enum.auto()  # the system's function that offers the core to another thread
    COUNTERS = enum.auto()  # the word at which they start: threads that came, parts done, and each part's phase
    GIVEN = enum.auto()  # the first of the words for `Given` arguments


class Stage(enum.IntEnum):
    """Calls that a band of rows can go through by itself, or one attention."""

    FIRST_WORD = 0  # among the calls
    CALL_COUNT = enum.auto()
    ROWS_EACH = enum.auto()  # in a sequence, or 0 for a row for each token
    IS_ATTENTION = enum.auto()


def drive(code: Code) -> None:
    job, team = code.words, _Team(code)
    arguments = Pointer(code.on_stack(f"[{3 + MOST_ARGUMENTS} x i64]"), I64)
    for number in code.loop(0, job[Job.STAGE_COUNT]):
        stage = _pointer(job, Job.STAGES) + number * len(Stage)
        each, is_attention = stage[Stage.ROWS_EACH], stage[Stage.IS_ATTENTION] > 0
        rows = where(each > 0, job[Job.SEQUENCES] * each, job[Job.TOKENS])
        # Few rows go together, and the threads share out each call. Many are shared out in bands.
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

            team.phase(work)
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


class _Team:
    def __init__(self, code: Code) -> None:
        self._code, counters = code, code.words + code.words[Job.COUNTERS]
        self._done, self._claims = counters + LINE_WORDS, counters + 2 * LINE_WORDS
        self._phase = Variable(code.number(0))
        self.parts, self.member = code.words[Job.PARTS], self._add_one(counters)

    def phase(self, work: Callable[[Value], None]) -> None:
        code, phase, turn = self._code, self._phase.get(), Variable(self._code.number(0))

        def is_open() -> Value:
            return self._read(self._done) < (phase + 1) * self.parts

        with code.as_long_as(is_open):
            with code.when(turn.get() < self.parts):
                part = self.member + turn.get()
                part = where(part < self.parts, part, part - self.parts)
                with code.when(self._read(claim := self._claims + part * LINE_WORDS).equals(phase)):
                    swap = code.value(f"cmpxchg {claim.address}, {phase}, {phase + 1} acq_rel acquire", "{i64, i1}")
                    with code.when(code.value(f"extractvalue {swap}, 1", BOOL)):
                        work(part)
                        self._add_one(self._done)
            with code.when(turn.get() >= self.parts):
                code.do(code.instructions.pause)
            with code.when(turn.get() > larger(self.parts, _SPINS)):
                code.do(f"call i32 {code.words.of(POINTER)[Job.YIELD].name}()")
            turn.set(turn.get() + 1)
        self._phase.set(phase + 1)

    def _read(self, counter: Pointer) -> Value:
        return self._code.value(f"load atomic i64, {counter.address} acquire, align 8", I64)

    def _add_one(self, counter: Pointer) -> Value:
        return self._code.value(f"atomicrmw add {counter.address}, i64 1 acq_rel", I64)
