"""Each command parses its options, calls the function of the same name, and shows the result."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show, showing_progress
from onnxpress.cli.pushing import push
from onnxpress.cli.serving import serve
from onnxpress.cli.streaming import TextPrinter
from onnxpress.precisions import PRECISIONS

app = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

_PRECISIONS = ", ".join(precision.name for precision in PRECISIONS)
Input = Annotated[Path, Argument(metavar="IN", help="An ONNX file.")]
Output = Annotated[Path, Argument(metavar="OUT", help="The ONNX file to write.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onnxpress {version('onnxpress')}")
        raise Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn a trained model into ONNX files that are small, fast and shown to be right.

    Exit status: 0 done, 1 a check fell short, 2 bad input or usage.
    """


@app.command()
def build(
    model: Annotated[str, Argument(help="A Hub id, a model's folder, an .onnx file, or file.py:Class.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the bundle.")],
    task: shared.Task = None,
    precision: Annotated[
        str | None, Option(metavar="P,P", help=f"Any of {_PRECISIONS}; or auto.", show_default="int8; fp16 for gpu")
    ] = None,
    target: Annotated[str | None, shared.TARGET] = None,
    data: shared.Data = None,
    column: shared.Columns = None,
    samples: shared.Samples = None,
    min_agreement: shared.MinAgreement = None,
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
    opset: Annotated[int | None, Option(help="The ONNX opset, from 18 to 23.", show_default="21")] = None,
    outputs: shared.Outputs = None,
    keep_padding: shared.KeepPadding = False,
    exclude: shared.Exclude = None,
    block_size: shared.BlockSize = None,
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
        Option(metavar="SIZE", help="A model too large to tune in this is streamed.", show_default="all there is"),
    ] = None,
    init: shared.Init = None,
    weights: shared.Weights = None,
    tokenizer: shared.Tokenizer = None,
    preprocessor: shared.Preprocessor = None,
    example_inputs: shared.ExampleInputs = None,
    dynamic_axes: shared.DynamicAxes = None,
    output_names: shared.OutputNames = None,
    vendor_runtime: Annotated[
        bool, Option("--vendor-runtime", help="Copy the JavaScript runtime into a web bundle, for offline use.")
    ] = False,
    trust_remote_code: shared.TrustRemoteCode = False,
    allow_pickle: shared.AllowPickle = False,
    as_json: shared.Json = False,
) -> None:
    """Export, rewrite, quantize and check a model."""
    with showing_progress("Starting") as progress:
        result = onnxpress.build(
            model,
            output,
            task=task,
            precision=precision,
            target=target,
            revision=revision,
            pooling=pooling,
            labels=labels,
            prompt=prompt,
            score_tokens=score_tokens,
            score_temperature=score_temperature,
            opset=opset,
            outputs=outputs,
            keep_padding=keep_padding,
            exclude=exclude or (),
            block_size=block_size,
            data=data,
            columns=shared.parse_columns(column),
            samples=samples,
            calibration=calibration,
            min_agreement=min_agreement,
            max_size=max_size,
            search_seconds=search_seconds,
            plan=plan,
            verify=verify,
            max_memory=max_memory,
            init=init,
            weights=weights,
            tokenizer=tokenizer,
            preprocessor=preprocessor,
            example_inputs=example_inputs,
            dynamic_axes=dynamic_axes,
            output_names=output_names,
            vendor_runtime=vendor_runtime,
            trust_remote_code=trust_remote_code,
            allow_pickle=allow_pickle,
            progress=progress,
        )
    show(result, as_json)
    raise Exit(0 if result.passed or (result.passed is None and not verify) else 1)


@app.command()
def quantize(
    model: Input,
    output: Output,
    precision: Annotated[str, Option(help=f"One of {_PRECISIONS.removeprefix('fp32, ')}.")] = "int8",
    target: Annotated[str, shared.TARGET] = "cpu",
    granularity: Annotated[
        str | None,
        Option(help="What shares a scale: tensor, channel or block.", show_default="channel; block for int4"),
    ] = None,
    block_size: shared.BlockSize = None,
    symmetric: Annotated[bool, Option("--symmetric/--asymmetric", help="Asymmetric adds zero points.")] = True,
    include: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Quantize only matching weights, nodes or operators.")
    ] = None,
    exclude: shared.Exclude = None,
    threads: Annotated[
        int | None, Option(help="How many threads to use.", show_default="one for each core, up to 4")
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Use fewer threads to stay under this, such as 300MB.")
    ] = None,
    external_data: shared.ExternalData = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan and the resulting size, and write nothing.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Quantize an ONNX file of any size, without running it."""
    with showing_progress("Starting") as progress:
        result = onnxpress.quantize(
            model,
            output,
            precision=precision,
            target=target,
            granularity=granularity,
            block_size=block_size,
            symmetric=symmetric,
            include=include or (),
            exclude=exclude or (),
            threads=threads,
            max_memory=max_memory,
            external_data=external_data,
            dry_run=dry_run,
            progress=progress,
        )
    show(result, as_json)


@app.command()
def optimize(
    model: Input,
    output: Output,
    target: Annotated[str, shared.TARGET] = "cpu",
    outputs: shared.Outputs = None,
    keep_padding: shared.KeepPadding = False,
    data: Annotated[Path | None, Option(help="An .npz file of real inputs to check on as well.")] = None,
    external_data: shared.ExternalData = None,
    as_json: shared.Json = False,
) -> None:
    """Make an ONNX file faster, with the same answers."""
    with showing_progress("Starting") as progress:
        result = onnxpress.optimize(
            model,
            output,
            target=target,
            outputs=outputs,
            keep_padding=keep_padding,
            data=data,
            external_data=external_data,
            progress=progress,
        )
    show(result, as_json)
    raise Exit(0 if result.passed else 1)


@app.command()
def verify(
    model: Annotated[str, Argument(help="A bundle; or, with CANDIDATE, any model as the reference.")],
    candidate: Annotated[
        str | None, Argument(help="A bundle, an .onnx file or a checkpoint to compare with it.")
    ] = None,
    task: shared.Task = None,
    data: shared.Data = None,
    column: shared.Columns = None,
    samples: shared.Samples = None,
    min_agreement: shared.MinAgreement = None,
    browser: Annotated[bool, Option("--browser", help="Also run the bundle in Chromium, on wasm and WebGPU.")] = False,
    provider: shared.Providers = None,
    threads: shared.Threads = None,
    init: shared.Init = None,
    weights: shared.Weights = None,
    tokenizer: shared.Tokenizer = None,
    preprocessor: shared.Preprocessor = None,
    example_inputs: shared.ExampleInputs = None,
    dynamic_axes: shared.DynamicAxes = None,
    output_names: shared.OutputNames = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    allow_pickle: shared.AllowPickle = False,
    as_json: shared.Json = False,
) -> None:
    """Check a bundle on this machine, or compare two models."""
    with showing_progress("Starting") as progress:
        result = onnxpress.verify(
            model,
            candidate,
            task=task,
            data=data,
            columns=shared.parse_columns(column),
            samples=samples,
            min_agreement=min_agreement,
            browser=browser,
            providers=provider or (),
            threads=threads,
            init=init,
            weights=weights,
            tokenizer=tokenizer,
            preprocessor=preprocessor,
            example_inputs=example_inputs,
            dynamic_axes=dynamic_axes,
            output_names=output_names,
            trust_remote_code=trust_remote_code,
            allow_pickle=allow_pickle,
            progress=progress,
        )
    show(result, as_json)
    raise Exit(0 if result.passed else 1)


@app.command()
def bench(
    models: Annotated[
        list[str], Argument(help="Bundles, .onnx files, or checkpoints and file.py:Class to run in PyTorch.")
    ],
    batch_sizes: Annotated[str, Option(metavar="N,N", help="Rows in a call.")] = "1,8",
    lengths: Annotated[str, Option(metavar="N,N", help="Tokens in a row.")] = "32,128",
    threads: Annotated[str, Option(metavar="N,N", help="Thread counts.")] = "1",
    new_tokens: Annotated[int, Option(help="Tokens to generate in a call, for a model that does.")] = 32,
    ragged: Annotated[bool, Option("--ragged", help="Give rows random lengths, and pad them.")] = False,
    seconds: Annotated[float, Option(help="How long to time each shape.")] = 2.0,
    task: shared.Task = None,
    provider: shared.Providers = None,
    init: shared.Init = None,
    weights: shared.Weights = None,
    tokenizer: shared.Tokenizer = None,
    preprocessor: shared.Preprocessor = None,
    example_inputs: shared.ExampleInputs = None,
    dynamic_axes: shared.DynamicAxes = None,
    output_names: shared.OutputNames = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    allow_pickle: shared.AllowPickle = False,
    as_json: shared.Json = False,
) -> None:
    """Time models side by side."""
    with showing_progress("Starting", animated=False) as progress:
        result = onnxpress.bench(
            models,
            batch_sizes=shared.parse_numbers(batch_sizes, "--batch-sizes"),
            lengths=shared.parse_numbers(lengths, "--lengths"),
            threads=shared.parse_numbers(threads, "--threads"),
            new_tokens=new_tokens,
            ragged=ragged,
            seconds=seconds,
            task=task,
            providers=provider or (),
            init=init,
            weights=weights,
            tokenizer=tokenizer,
            preprocessor=preprocessor,
            example_inputs=example_inputs,
            dynamic_axes=dynamic_axes,
            output_names=output_names,
            trust_remote_code=trust_remote_code,
            allow_pickle=allow_pickle,
            progress=progress,
        )
    show(result, as_json)


@app.command()
def inspect(
    model: Annotated[Path, Argument(help="An ONNX file or a bundle.")],
    precision: shared.BundlePrecision = None,
    as_json: shared.Json = False,
) -> None:
    """Show a file's inputs, outputs, operators and bytes."""
    show(onnxpress.inspect(model, precision=precision), as_json)


@app.command()
def run(
    bundle: Annotated[Path, Argument(help="A folder that build wrote.")],
    inputs: Annotated[
        list[str], Argument(help="Texts, images, recordings or .npz files; - reads one a line from standard input.")
    ],
    query: Annotated[
        str | None, Option("--query", "--question", help="The first text of each pair; the inputs are the second.")
    ] = None,
    labels: Annotated[str | None, Option(metavar="A,B", help="Candidates for a zero-shot classifier.")] = None,
    precision: shared.BundlePrecision = None,
    provider: shared.Providers = None,
    threads: shared.Threads = None,
    batch_size: Annotated[int, Option(help="The most inputs in one call.")] = 32,
    chat: Annotated[bool, Option("--chat", help="Put each text into the model's chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(help="The most tokens to generate.", show_default="256")] = None,
    as_json: shared.Json = False,
) -> None:
    """Run a bundle on texts, images or recordings."""
    if inputs == ["-"]:
        inputs = shared.parse_lines(sys.stdin.buffer.read())
    printer = TextPrinter(inputs)
    predictions = onnxpress.run(
        bundle,
        inputs,
        query=query,
        labels=labels,
        precision=precision,
        providers=provider or (),
        threads=threads,
        batch_size=batch_size,
        chat=chat,
        max_new_tokens=max_new_tokens,
        on_text=None if as_json else printer,
    )
    if printer.has_printed:
        printer.finish(predictions)
    else:
        show(predictions, as_json, inputs)


app.command()(push)
app.command()(serve)
