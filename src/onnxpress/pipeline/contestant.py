"""One model that `bench` times. It lives in a process of its own."""

from __future__ import annotations

from onnxpress.errors import OnnxpressError
from onnxpress.measure.feeds import Case, has_length, make_feed
from onnxpress.measure.timing import peak_memory, timed
from onnxpress.pipeline.subjects import open_subject
from onnxpress.sources.source import SourceRequest


class Contestant:
    def open(self, request: SourceRequest, providers: tuple[str, ...], threads: int) -> dict[str, object]:
        self._subject = open_subject(request)
        self._run = self._subject.open(providers, threads)
        return {"name": self._subject.name, "size": self._subject.size, "has_length": has_length(self._subject.inputs)}

    def prepare(self, batch: int, length: int, ragged: bool) -> None:
        for spec in self._subject.inputs:
            asked = (batch, length) if spec.name == "input_ids" else (batch,) * (len(spec.shape) > 1)
            if any(
                isinstance(fixed, int) and fixed != wanted for fixed, wanted in zip(spec.shape, asked, strict=False)
            ):
                raise OnnxpressError(f"{self._subject.name} takes only {spec.name} of shape {list(spec.shape)}.")
        self._feed = make_feed(self._subject.inputs, Case(batch, length, "right" if ragged else ""))
        self._run(self._feed)

    def time(self) -> float:
        return timed(lambda: self._run(self._feed))

    def peak_memory(self) -> int:
        return peak_memory()
