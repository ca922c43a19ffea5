"""The `verify` command."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Exit, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show, showing_progress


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
            column=column,
            samples=samples,
            min_agreement=min_agreement,
            browser=browser,
            provider=provider or (),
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
