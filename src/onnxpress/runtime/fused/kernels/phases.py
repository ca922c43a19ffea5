"""Synchronize the threads of a job with atomics and spin waits, so that none has to sleep.

Work comes in phases, each cut into one part for each thread. A thread claims its own part, then any that is still
unclaimed, and waits until all are done. So nobody waits for a thread that is late, and one thread can do it all.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

from onnxpress.runtime.fused.kernels.code import BOOL, I64, POINTER, Code, Pointer, Value, Variable
from onnxpress.runtime.fused.kernels.vectors import where

LINE_WORDS = 8  # each counter has a cache line of its own
_SPINS = 32  # spins between two yields to the OS scheduler
_LINGERING_SPINS = 15_000  # about 0.5 ms: enough to bridge back-to-back calls, without idling long after the last


class Board(enum.IntEnum):
    """Indices into the board, the per-process array through which a caller publishes its job to helper threads."""

    JOB = 0  # the job's address; 0 if there is none, and -1 while helpers leave the last one
    DRIVER = 1  # the function that every thread calls with the job
    INSIDE = LINE_WORDS  # the number of helpers that may be reading the job
    AWAKE = 2 * LINE_WORDS  # the number of helpers that are polling the board
    YIELD = 3 * LINE_WORDS  # the system's function that offers the core to another thread


def lead(code: Code) -> None:
    """Emit the caller's entry point, which takes a board and a job. If the board is taken, it runs the job alone."""
    board, job = Pointer(code.words.of(POINTER)[0], I64), code.words[1]
    is_shown = _swapped(board + Board.JOB, code.number(0), job)
    _drive(board, code.words.of(POINTER)[1])
    with code.when(is_shown):
        _swapped(board + Board.JOB, job, code.number(-1))
        spins = Variable(code.number(0))
        with code.as_long_as(lambda: _read(board + Board.INSIDE) > 0):  # the job's memory is about to be freed
            _spin(board, spins)
        _swapped(board + Board.JOB, code.number(-1), code.number(0))


def assist(code: Code) -> None:
    """Emit a helper's loop, which runs the board's jobs. It spins a while before returning, as waking takes 0.1 ms."""
    board, spins = code.words, Variable(code.number(0))
    _add(board + Board.AWAKE, 1)
    with code.as_long_as(lambda: spins.get() < _LINGERING_SPINS):
        with code.when(_read(board + Board.JOB) > 0):
            _add(board + Board.INSIDE, 1)
            job = code.value(f"load atomic ptr, {board.address} seq_cst, align 8", POINTER)
            with code.when(code.value(f"icmp sgt {job}, null", BOOL)):
                _drive(board, job)
            _add(board + Board.INSIDE, -1)
            spins.set(0)
        _spin(board, spins)
    _add(board + Board.AWAKE, -1)


class Phases:
    def __init__(self, board: Pointer, counters: Pointer, parts: Value) -> None:
        """`counters` must start at 0. They count the threads that joined, the finished parts, and each part's phase."""
        self._code, self._board, self.parts = parts.code, board, parts
        self._done, self._claims = counters + LINE_WORDS, counters + 2 * LINE_WORDS
        self._phase, self.member = Variable(parts.code.number(0)), _add(counters, 1)

    def next(self, work: Callable[[Value], None]) -> None:
        code, phase = self._code, self._phase.get()
        turn, spins = Variable(code.number(0)), Variable(code.number(0))
        with code.as_long_as(lambda: _read(self._done) < (phase + 1) * self.parts):
            with code.when(turn.get() < self.parts):
                part = self.member + turn.get()
                part = where(part < self.parts, part, part - self.parts)
                claim = self._claims + part * LINE_WORDS
                with code.when(_read(claim).equals(phase)), code.when(_swapped(claim, phase, phase + 1)):
                    work(part)
                    _add(self._done, 1)
            with code.when(turn.get() >= self.parts):
                _spin(self._board, spins)
            turn.set(turn.get() + 1)
        self._phase.set(phase + 1)


def _drive(board: Pointer, job: Value) -> None:
    job.code.do(f"call void {board.of(POINTER)[Board.DRIVER].name}({job})")


def _spin(board: Pointer, spins: Variable) -> None:
    code = board.address.code
    code.do(code.instructions.pause)
    spins.set(spins.get() + 1)
    with code.when((spins.get() % _SPINS).equals(0)):
        code.do(f"call i32 {board.of(POINTER)[Board.YIELD].name}()")


def _read(counter: Pointer) -> Value:
    return counter.address.code.value(f"load atomic i64, {counter.address} seq_cst, align 8", I64)


def _add(counter: Pointer, number: int) -> Value:
    """Add atomically, and return the previous value."""
    return counter.address.code.value(f"atomicrmw add {counter.address}, i64 {number} seq_cst", I64)


def _swapped(word: Pointer, old: Value, new: Value) -> Value:
    both = old.code.value(f"cmpxchg {word.address}, {old}, {new} seq_cst seq_cst", "{i64, i1}")
    return old.code.value(f"extractvalue {both}, 1", BOOL)
