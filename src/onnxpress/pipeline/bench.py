"""`bench`: time models side by side. Each runs in its own process, so that its peak memory can be measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from onnxpress.arguments import Names, Numbers, PathLike, as_numbers, as_providers
from onnxpress.errors import OnnxpressError, check_range
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.bench_worker import Workload
from onnxpress.pipeline.benchmarking import benchmark
from onnxpress.pipeline.loaded_models import files_as_loaded, first_bundle, like_bundle
from onnxpress.pipeline.module_arguments import DynamicAxes, Init, as_module, as_named, refuse_idle_options
from onnxpress.progress import Progress, silent
from onnxpress.results import BenchResult


def bench(
    models: PathLike | Iterable[PathLike],
    *,
    batch_sizes: Numbers = (1, 8),
    lengths: Numbers = (32, 128),
    threads: Numbers = (1,),
    new_tokens: int = 32,
    ragged: bool = False,
    seconds: float = 2.0,
    task: str | None = None,
    provider: Names = (),
    engine: str | None = None,
    init: Init | None = None,
    weights: PathLike | None = None,
    tokenizer: object = None,
    preprocessor: object = None,
    example_inputs: object = None,
    dynamic_axes: DynamicAxes | None = None,
    output_names: Names | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: Progress = silent,
) -> BenchResult:
    """Time bundles, ONNX files and checkpoints (in PyTorch) on dummy inputs, for `seconds` at each shape.

    With `ragged`, rows have random lengths and are padded. Speed-ups are over the first model. A generative model
    gets a prompt of each length, and generates `new_tokens`. A bundle's files run in `engine`, as in `load`, and a
    file that is named by itself runs in ONNX Runtime.
    """
    providers = as_providers(provider)
    names = [file for model in as_named(models) for file in files_as_loaded(model, providers, [engine])]
    check_range(new_tokens, "--new-tokens", 2, 65536)
    check_range(seconds, "--seconds", 0, 3600)
    sizes, lengths = as_numbers(batch_sizes, "--batch-sizes", 4096), as_numbers(lengths, "--lengths", 65536)
    workload = Workload(sizes, lengths, ragged, new_tokens, seconds, providers)
    counts = as_numbers(threads, "--threads", 1024)
    if not names:
        raise OnnxpressError("There is no model to time. Name a bundle, an .onnx file or a checkpoint.")
    _, module = as_module(names[0], init, weights, tokenizer, preprocessor, example_inputs, dynamic_axes, output_names)
    refuse_idle_options(module, names)
    request = SourceOptions(
        "", task=task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, module=module
    )
    bundle = first_bundle(names)
    requests = [like_bundle(dataclasses.replace(request, model=name), bundle) for name in names]

    runs = [benchmark(requests, workload, count, progress) for count in counts]
    timings = tuple(timing for result in runs for timing in result.timings)
    notes = tuple(dict.fromkeys(note for result in runs for note in result.notes))
    if not timings:
        raise OnnxpressError(f"No shape could be timed; choose other --batch-sizes or --lengths. {notes[-1]}")
    return BenchResult(timings, notes)
