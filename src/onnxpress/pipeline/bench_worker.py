"""The process that holds one model for `bench`."""

from __future__ import annotations

import json
import sys

from onnxpress.errors import OnnxpressError
from onnxpress.measure.feeds import Case, has_length, make_feed
from onnxpress.measure.timing import peak_memory, timed
from onnxpress.pipeline.subjects import open_subject
from onnxpress.sources.source import SourceRequest


class _Contestant:
    def open(
        self,
        model: str,
        task: str | None,
        providers: list[str],
        threads: int,
        trust_remote_code: bool,
        allow_pickle: bool,
    ) -> dict[str, object]:
        request = SourceRequest(model, task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
        self._subject = open_subject(request)
        self._run = self._subject.open(tuple(providers), threads)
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


def _serve() -> None:
    contestant, answers = _Contestant(), sys.stdout
    sys.stdout = sys.stderr  # a library's stray print must not pass for an answer
    for line in sys.stdin:
        verb, arguments = json.loads(line)
        try:
            answer = [getattr(contestant, verb)(**arguments), None]
        except OnnxpressError as error:
            answer = [None, str(error)]
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
