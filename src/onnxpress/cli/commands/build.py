"""The `build` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import forward


@shared.with_flags(shared.MODEL_FLAGS)
def build(
    context: Context,
    model: Annotated[str, Argument(help="A Hub id, a model's folder, an .onnx file, or file.py:Class.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the bundle.")],
    task: shared.Task = None,
    precision: Annotated[
        str | None,
        Option(metavar="P,P", help=f"Any of {shared.PRECISION_NAMES}; or auto.", show_default=shared.USUAL_PRECISION),
    ] = None,
    target: Annotated[str | None, shared.TARGET] = None,
    data: shared.Data = None,
    column: shared.Columns = None,
    samples: shared.Samples = None,
    min_agreement: shared.MinAgreement = None,
    min_overlap: shared.MinOverlap = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="The largest that a file may be, such as 50MB.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    pooling: Annotated[str | None, Option(help="How an embedding is made: cls, mean, last or pooler.")] = None,
    labels: Annotated[
        str | None, Option(metavar="A,B", help="New names for the classes, in order; or zero-shot candidates.")
    ] = None,
    prompt: Annotated[
        str | None,
        Option(help="For ranking by a language model: qwen3-reranker, zerank, or a template or its file."),
    ] = None,
    score_tokens: Annotated[
        str | None, Option(metavar="YES,NO", help="The token whose logit ranks, or two whose difference does.")
    ] = None,
    score_temperature: Annotated[
        float | None, Option(metavar="T", help="`run` gives sigmoid(logit / T) as the score.", show_default="1")
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="JSON", help='Named prompts for an embedder, as in {"query": "query: "}.')
    ] = None,
    prompt_name: Annotated[str | None, Option(help="The prompt that `run` uses unless given another.")] = None,
    language: Annotated[str | None, Option(help="The language that `run` expects.", show_default="detected")] = None,
    max_length: Annotated[
        int | None, Option(help="The number of tokens at which texts are cut.", show_default="the model's own")
    ] = None,
    trim_vocabulary: Annotated[
        bool, Option("--trim-vocabulary", help="Keep only the tokens for the alphabets of your --data.")
    ] = False,
    opset: Annotated[int | None, Option(help="The ONNX opset, from 18 to 23.", show_default="21")] = None,
    outputs: shared.Outputs = None,
    keep_padding: shared.KeepPadding = False,
    drop_padding: shared.DropPadding = False,
    exclude: shared.Exclude = None,
    block_size: shared.BlockSize = None,
    prune: Annotated[
        bool, Option("--prune", help="Drop the heads and neurons that your --data does not need, within the budget.")
    ] = False,
    prune_seconds: Annotated[float, Option(help="After how long --prune tries no further size.")] = 600,
    calibration: Annotated[bool, Option(help="Use the samples to quantize better.")] = True,
    search_seconds: Annotated[
        float, Option(help="How long to search for layers to raise, if the budget is missed.")
    ] = 180,
    plan: Annotated[
        Path | None, Option(help="An earlier bundle, whose decisions are replayed to the same bytes.")
    ] = None,
    verify: Annotated[bool, Option(help="Run the model, to calibrate and to check the files.")] = True,
    max_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="For the whole process. A model too large to tune in this is streamed.",
            show_default="all there is",
        ),
    ] = None,
    threads: Annotated[
        int | None, Option(help="The most threads that run the model. Speed is timed on one.", show_default="all")
    ] = None,
    vendor_runtime: Annotated[
        bool, Option("--vendor-runtime", help="Copy the JavaScript runtime into a web bundle, for offline use.")
    ] = False,
    as_json: shared.Json = False,
    **flags: object,
) -> None:
    """Export, rewrite, quantize and check a model."""
    result = forward(onnxpress.build, context)
    raise Exit(0 if result.passed or (result.passed is None and not verify) else 1)
