"""`run`: a bundle on a few inputs, or on every row of a data file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnxpress.arguments import ColumnNames, Names, PathLike, as_columns, as_path
from onnxpress.data.reading import Data
from onnxpress.errors import OnnxpressError
from onnxpress.pipeline.bulk import run_in_bulk
from onnxpress.progress import Progress, silent
from onnxpress.results import Prediction, RunResult
from onnxpress.runtime.model import Input, call_of, open_model
from onnxpress.runtime.processors.processor import OnText


def run(
    bundle: PathLike,
    inputs: Input | Iterable[Input] | None = None,
    *,
    data: Data | None = None,
    output: PathLike | None = None,
    column: ColumnNames | None = None,
    precision: str | None = None,
    provider: Names = (),
    threads: int | None = None,
    engine: str | None = None,
    query: str | None = None,
    labels: Names | None = None,
    hypothesis_template: str | None = None,
    multi_label: bool = False,
    threshold: float | None = None,
    batch_size: int = 32,
    prompt_name: str | None = None,
    language: str | None = None,
    chat: bool = False,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Names | None = None,
    seed: int | None = None,
    on_text: OnText | None = None,
    progress: Progress = silent,
) -> list[Prediction] | RunResult:
    """One prediction for each of `inputs`; or, with `data` and `output`, a file with a row for each of the data's.

    The other keywords are those of `load` and of the model that it returns. To call a model more than once, use `load`.
    """
    call = call_of(locals())
    if (inputs is None) == (data is None):
        raise OnnxpressError("Give either some inputs, or a file of them with --data.")
    if (data is None) != (output is None) or (column and data is None):
        raise OnnxpressError(
            "--data, --output and --column go together, as in --data texts.csv -o out.jsonl. The output may be "
            ".jsonl, .csv, .parquet or .npy."
        )
    model = open_model(bundle, precision, provider, threads, engine)
    if data is None or output is None:
        return model.processor(model.run, inputs, call)
    return run_in_bulk(model, data, as_columns(column), call, as_path(output), progress)
