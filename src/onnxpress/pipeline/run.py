"""`run`: run a bundle on a few inputs, or on every row of a data file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from onnxpress.arguments import ColumnNames, Names, PathLike, as_columns, as_path
from onnxpress.call import Call, listing
from onnxpress.data.reading import Data
from onnxpress.errors import OnnxpressError
from onnxpress.pipeline.bulk import run_in_bulk
from onnxpress.progress import Progress, silent
from onnxpress.results import Prediction, RunResult
from onnxpress.runtime.model import Input, open_model


@listing()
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
    progress: Progress = silent,
    **options: Any,
) -> list[Prediction] | RunResult:
    """Return a prediction for each of `inputs`, or write one for each row of `data` to the file `output`.

    The other keywords are those of `load` and of the model that it returns. To call a model more than once, use `load`.
    """
    call = Call(**options)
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
