"""Pool waiting requests into batches. One thread runs the model, and takes whatever waits as soon as it is free."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.processors.processor import Call, Processor
from onnxpress.runtime.processors.text import MAX_TOKENS
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner
from onnxpress.service.limits import Limits
from onnxpress.service.metrics import Metrics
from onnxpress.service.refusals import RefusalError

_MEDIA_TOKENS = 512  # what an image or a recording counts as
_MOST_INPUTS = 256  # in one batch


@dataclass
class Answered:
    predictions: list[Prediction] = field(default_factory=list)
    tokens: int = 0  # in the inputs


@dataclass(eq=False)
class _Job:
    """One request."""

    items: Sequence[object]
    call: Call
    answered: Answered = field(default_factory=Answered)
    taken: int = 0
    future: Future[Answered] = field(default_factory=Future)


class Pool:
    def __init__(self, processor: Processor, run: Runner, limits: Limits, metrics: Metrics) -> None:
        self.processor, self._run, self._limits, self._metrics = processor, run, limits, metrics
        self._waiting: collections.deque[_Job] = collections.deque()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "onnxpress")  # its thread starts with the first request, so after a fork

    async def answer(self, items: Sequence[object], call: Call) -> Answered:
        """`items` are what a loaded model takes, but never paths."""
        if len(items) > self._limits.max_inputs:
            raise RefusalError(413, f"A request may have at most {self._limits.max_inputs:,} inputs. Split it.")
        self.processor.refuse_idle_options(call)
        if not items:
            return Answered()
        job = _Job(items, dataclasses.replace(call, batch_size=_MOST_INPUTS))
        job.future.set_running_or_notify_cancel()
        with self._lock:
            self._waiting.append(job)
        self._worker.submit(self._work)
        return await asyncio.wrap_future(job.future)

    def _work(self) -> None:
        while self._waiting:
            if batch := self._next_batch():
                self._run_batch(batch)
            with self._lock:
                # A long request goes to the back after each batch, so that it holds up no short one.
                unfinished = (job for job in self._waiting if not job.future.done())
                self._waiting = collections.deque(sorted(unfinished, key=batch.__contains__))

    def _next_batch(self) -> dict[_Job, list[Sample]]:
        """From the first request, and from later ones with the same options for as long as there is room."""
        with self._lock:
            jobs = list(self._waiting)
        pools = self._limits.batch_tokens > 0 and not self.processor.generates
        room, batch = self._limits.batch_tokens or MAX_TOKENS, dict[_Job, list[Sample]]()
        for job in (job for job in (jobs if pools else jobs[:1]) if job.call == jobs[0].call):
            try:
                while room > 0 and job.taken < len(job.items):
                    sample = self.processor.sample(job.items[job.taken], job.call)
                    tokens = self.processor.token_count(sample)
                    job.taken, job.answered.tokens = job.taken + 1, job.answered.tokens + tokens
                    batch.setdefault(job, []).append(sample)
                    room -= tokens or _MEDIA_TOKENS
            except Exception as error:  # whatever it is, it belongs to this request alone
                named = isinstance(error, OnnxpressError) and len(job.items) > 1
                job.future.set_exception(OnnxpressError(f"Input {job.taken}: {error}") if named else error)
                batch.pop(job, None)
        return batch

    def _run_batch(self, batch: dict[_Job, list[Sample]]) -> None:
        first, samples = next(iter(batch)), [sample for own in batch.values() for sample in own]
        try:
            predictions = iter(self.processor.predict(self._run, samples, first.call))
        except Exception as error:
            if len(batch) == 1:
                first.future.set_exception(error)
            for job in batch if len(batch) > 1 else ():  # only the request that is at fault is to fail
                self._run_batch({job: batch[job]})
            return
        self._metrics.batches.observe(len(samples))
        for job, own in batch.items():
            job.answered.predictions += [next(predictions) for _ in own]
            if job.taken == len(job.items):
                self._metrics.tokens.inc(job.answered.tokens)
                job.future.set_result(job.answered)
