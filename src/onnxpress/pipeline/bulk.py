"""Run a model on every row of a data file, in memory that does not grow with their number."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from onnxpress.call import Call, Feature
from onnxpress.data.ids import kinds_of_id
from onnxpress.data.inputs import InputRow, input_rows
from onnxpress.data.outputs import OutputRow, writer_for
from onnxpress.data.reading import Data
from onnxpress.disk.replacing import replacing
from onnxpress.errors import OnnxpressError
from onnxpress.progress import Pace, Progress
from onnxpress.results import Prediction, RunResult
from onnxpress.runtime.model import Opened
from onnxpress.runtime.sample import Kind

# There are enough texts that those of like length can share a batch, and few enough that progress shows.
_TEXTS_AT_ONCE, _PROMPTS_AT_ONCE, _OTHERS_AT_ONCE = 512, 128, 8
_FAILURES_LISTED, _FAILURES_BEFORE_GIVING_UP = 20, 1000


def run_in_bulk(
    model: Opened, data: Data, columns: Mapping[str, str], call: Call, output: Path, progress: Progress
) -> RunResult:
    processor, notes = model.processor, list[str]()
    processor.refuse_idle_options(call)
    writer_for(output, processor.task.answer)  # a wrong name is refused before the data is read
    _refuse_replacing(output, model.bundle.folder, data)

    def rows(notes: list[str]) -> Iterator[InputRow]:
        takes_pairs = Feature.PAIRS in processor.features and call.query is None and call.labels is None
        kind = Kind.TEXT if processor.task.kind is Kind.PAIR and not takes_pairs else processor.task.kind
        return input_rows(data, kind, takes_pairs, columns, notes)

    with replacing(output) as unfinished:
        total, id_kinds, tally, written = None, list[object](), _Tally(), dict[str, None]()
        if isinstance(data, str | os.PathLike):
            progress("Counting the rows", None)  # it also finds a damaged file before the long work
            count = itertools.count()
            id_kinds = kinds_of_id(row.id for row, _ in zip(rows([]), count, strict=False))
            total = next(count)
        answered = tally.counted(_answered(model, rows(notes), call, total, progress))
        writer_for(output, processor.task.answer, id_kinds)(unfinished, answered, written)
    failures, distinct_notes = tuple(tally.failures), tuple(dict.fromkeys([*notes, *written]))
    marked = (tally.unfinished, tally.other_alphabet)
    return RunResult(output, tally.rows, tally.failed, tally.truncated, failures, distinct_notes, *marked)


def _refuse_replacing(output: Path, bundle: Path, data: Data) -> None:
    if isinstance(data, str | os.PathLike) and output.exists() and os.path.exists(data) and output.samefile(data):  # noqa: PTH110
        raise OnnxpressError(f"The output {output} is the data itself. Choose another name.")
    if output.exists() and output.resolve().is_relative_to(bundle.resolve()):
        raise OnnxpressError(f"The output {output} is a file of the bundle's folder. Choose another name.")


def _answered(
    model: Opened, rows: Iterator[InputRow], call: Call, total: int | None, progress: Progress
) -> Iterator[OutputRow]:
    processor, done, pace = model.processor, 0, Pace(total)
    texts_at_once = max(_PROMPTS_AT_ONCE if processor.generates else _TEXTS_AT_ONCE, call.batch_size)
    while some := list(itertools.islice(rows, texts_at_once if processor.task.kind.is_text else _OTHERS_AT_ONCE)):
        progress(*pace.stage(done))
        readable = [row for row in some if not row.fault]
        results = dict(zip(map(id, readable), _results(model, readable, call), strict=True))
        for row in some:
            result = results.get(id(row), row.fault)
            yield OutputRow(row.id, result, "") if isinstance(result, Prediction) else OutputRow(row.id, None, result)
        done += len(some)
    progress(f"Ran {done:,} rows ({pace.rate(done)})", 1)


def _results(model: Opened, rows: Sequence[InputRow], call: Call) -> Sequence[Prediction | str]:
    """Return a prediction or an error message for each row. A batch that fails is halved, down to single rows."""
    try:
        return model.processor(model.run, [row.item for row in rows], call) if rows else []
    except OnnxpressError as error:
        if len(rows) == 1:
            return [f"{rows[0].where}: {error}"]
    return [*_results(model, rows[: len(rows) // 2], call), *_results(model, rows[len(rows) // 2 :], call)]


@dataclasses.dataclass
class _Tally:
    rows: int = 0
    failed: int = 0
    truncated: int = 0
    unfinished: int = 0
    other_alphabet: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)

    def counted(self, rows: Iterator[OutputRow]) -> Iterator[OutputRow]:
        for row in rows:
            self.rows, self.failed = self.rows + 1, self.failed + bool(row.error)
            self.truncated += bool(row.prediction and row.prediction.truncated)
            self.unfinished += bool(row.prediction and row.prediction.finish_reason == "length")
            self.other_alphabet += bool(row.prediction and row.prediction.other_alphabet)
            self.failures += [row.error] if row.error and self.failed <= _FAILURES_LISTED else []
            if self.failed == self.rows == _FAILURES_BEFORE_GIVING_UP:
                break
            yield row
        if self.failed == self.rows:
            raise OnnxpressError(f"None of the first {self.rows:,} rows can be run. {self.failures[0]}")
