"""Dynamic batching of waiting requests. One batch runs at a time, and a long one yields between model calls."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.text import MAX_TOKENS
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Runner
from onnxpress.service.limits import Limits
from onnxpress.service.media import measured
from onnxpress.service.metrics import Metrics
from onnxpress.service.turns import Pauses, Turn

_MEDIA_TOKENS = 512  # what an image or a recording counts as
_MOST_INPUTS, _MOST_CHUNKS = 256, 4  # in one batch
_SLICE_SECONDS = 0.05  # how long a batch runs before it yields to others
# A paused batch keeps its memory, so only so many may be under way. The last lane is kept for short inputs.
_LANES = 4
_SHORT_CHARACTERS, _SHORT_SECONDS = 20_000, 60
Part = TypeVar("Part")


@dataclass
class Answered(Generic[Part]):
    parts: list[Part] = field(default_factory=list)  # one for each input
    tokens: int = 0  # in the inputs
    truncated: int = 0
    other_alphabet: int = 0

    @property
    def headers(self) -> dict[str, str]:
        """HTTP headers that count the flagged inputs, for protocols whose responses have no field for the flags."""
        counts = {"X-Truncated-Inputs": self.truncated, "X-Other-Alphabet-Inputs": self.other_alphabet}
        return {name: str(count) for name, count in counts.items() if count}


@dataclass(eq=False)
class _Job:
    """One request. Its future is cancelled when its client has gone."""

    items: Sequence[object]
    call: Call
    keep: Callable[[Prediction], Any]
    is_short: bool
    answered: Answered[Any] = field(default_factory=Answered)
    answer_bytes: int = 0
    taken: int = 0
    future: Future[Answered[Any]] = field(default_factory=Future)

    def end(self, error: Exception | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # it has been cancelled meanwhile
            self.future.set_exception(error) if error else self.future.set_result(self.answered)


_Batch = dict[_Job, list[Sample]]


class _AbandonedError(Exception):
    """Every client of the batch has gone."""


class Pool:
    def __init__(
        self, processor: Processor, run: Runner, defaults: Call, pauses: Pauses, limits: Limits, metrics: Metrics
    ) -> None:
        """`run` must come from a model that was opened with `wrap=pauses.around`."""
        self.processor, self._run, self._pauses, self.limits, self._metrics = processor, run, pauses, limits, metrics
        self.defaults = defaults  # the server's own options, for requests that do not give them
        self._waiting: list[_Job] = []  # the jobs that have no inputs in a running batch
        self._lock, self._turn, self._workers = threading.Lock(), Turn(), 0
        self._threads = ThreadPoolExecutor(_LANES, "onnxpress")  # they start with the first request, so after a fork

    async def answer(
        self, items: Sequence[object], call: Call, keep: Callable[[Prediction], Part], with_defaults: bool = True
    ) -> Answered[Part]:
        """Queue model inputs (never paths) and await the results. Only `keep(prediction)` is held for each."""
        self.limits.refuse_many_inputs(len(items))
        self.processor.refuse_idle_options(call)
        if not items:
            return Answered()
        kind = self.processor.task.kind
        if kind in (Kind.IMAGE, Kind.AUDIO):
            extent = await asyncio.to_thread(measured, items, kind, self.limits)
            is_short = kind is Kind.IMAGE or extent <= _SHORT_SECONDS
        else:
            is_short = not isinstance(items, list) or _characters(items) <= _SHORT_CHARACTERS
        size = _MOST_CHUNKS if kind is Kind.AUDIO else _MOST_INPUTS
        options: dict[str, Any] = (self.defaults.given() if with_defaults else {}) | call.given() | {"batch_size": size}
        job = _Job(items, Call(**options), keep, is_short)
        with self._lock:
            self._waiting.append(job)
            self._start_worker(unless=1)
        return await asyncio.wrap_future(job.future)

    def _start_worker(self, unless: int) -> None:
        """Start a worker if jobs wait and fewer than `unless` workers are running. The caller must hold the lock."""
        if self._workers < unless and self._waiting:
            self._workers += 1
            self._threads.submit(self._work, self._turn.reserve())

    def _work(self, place: object) -> None:
        with self._turn.taken(place):
            while jobs := self._take_jobs():
                if batch := self._fill_batch(jobs):
                    self._run_batch(batch)
                with self._lock:  # a long request goes to the back after each batch, so that it holds up no short one
                    self._waiting += [job for job in batch if not job.future.done()]
                self._turn.pass_on()

    def _take_jobs(self) -> list[_Job]:
        """Return the first waiting request and those that can share its batch. An empty result retires the worker."""
        with self._lock:
            self._waiting = [job for job in self._waiting if not job.future.done()]
            jobs = [job for job in self._waiting if job.is_short or self._workers < _LANES]
            if not jobs:
                self._workers -= 1
                return []
        # A long document or recording goes by itself, since all in one batch wait for its end.
        pools = self.limits.batch_tokens > 0 and not self.processor.generates and jobs[0].is_short
        return [job for job in jobs if job.is_short and job.call == jobs[0].call] if pools else jobs[:1]

    def _fill_batch(self, jobs: Sequence[_Job]) -> _Batch:
        room, batch = self.limits.batch_tokens or MAX_TOKENS, _Batch()
        for job in jobs:
            try:
                while room > 0 and job.taken < len(job.items):
                    sample = self.processor.sample(job.items[job.taken], job.call)
                    tokens = self.processor.token_count(sample)
                    job.taken, job.answered.tokens = job.taken + 1, job.answered.tokens + tokens
                    batch.setdefault(job, []).append(sample)
                    room -= tokens or _MEDIA_TOKENS
            except Exception as error:  # whatever it is, it belongs to this request alone
                named = isinstance(error, OnnxpressError) and len(job.items) > 1
                job.end(OnnxpressError(f"Input {job.taken}: {error}") if named else error)
                batch.pop(job, None)
        with self._lock:
            self._waiting = [job for job in self._waiting if job not in batch]
        return batch

    def _run_batch(self, batch: _Batch) -> None:
        first, samples = next(iter(batch)), [sample for own in batch.values() for sample in own]
        self._pauses.before_call = self._pause_for(batch)
        try:
            predictions = iter(self.processor.marked_predictions(self._run, samples, first.call))
        except _AbandonedError:
            return
        except Exception as error:
            if len(batch) == 1:
                first.end(error)
            else:
                for job, own in batch.items():  # retry one by one, so that only the bad request fails
                    self._run_batch({job: own})
            return
        self._metrics.batches.observe(len(samples))
        for job, own in batch.items():
            self._deliver(job, [next(predictions) for _ in own])

    def _pause_for(self, batch: _Batch) -> Callable[[], None]:
        resumed = time.monotonic()

        def pause() -> None:
            nonlocal resumed
            if time.monotonic() - resumed > _SLICE_SECONDS:
                with self._lock:
                    self._start_worker(unless=_LANES)
                self._turn.pass_on()
                resumed = time.monotonic()
            if all(job.future.done() for job in batch):
                raise _AbandonedError

        return pause

    def _deliver(self, job: _Job, predictions: Sequence[Prediction]) -> None:
        try:
            parts = list(map(job.keep, predictions))
            job.answered.parts += parts
            job.answered.truncated += sum(item.truncated for item in predictions)
            job.answered.other_alphabet += sum(bool(item.other_alphabet) for item in predictions)
            job.answer_bytes += sum(len(part) for part in parts if isinstance(part, bytes))
            with self._lock:
                others = sum(other.answer_bytes for other in self._waiting)
            self.limits.refuse_large_answer(job.answer_bytes, others)
        except Exception as error:
            job.end(error)
            return
        if job.taken == len(job.items):
            self._metrics.tokens.inc(job.answered.tokens)
            job.end()


def _characters(item: object) -> int:
    if isinstance(item, list | tuple):
        return sum(map(_characters, item))
    return sum(map(_characters, item.values())) if isinstance(item, dict) else len(item) if isinstance(item, str) else 0
