"""`optimize`: apply the graph rewrites, without quantizing, to an ONNX file that another tool exported."""

from __future__ import annotations

from onnxpress.arguments import Names, PathLike, as_names, as_path
from onnxpress.compression.finishing import finished
from onnxpress.compression.rewriting import (
    REWRITING_OPSET,
    fp32_checker,
    keep_outputs,
    refuse_both_paddings,
    rewrite_checked,
    rewriting_context,
)
from onnxpress.compression.workbench import Workbench
from onnxpress.data.reading import Data, read_samples
from onnxpress.disk.locks import scratch_folder
from onnxpress.disk.replacing import explaining_writes
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import check_file, make_trial
from onnxpress.evaluation.odd_masks import odd_mask_trials
from onnxpress.evaluation.trials import shape_trials
from onnxpress.graph.edit import opset
from onnxpress.graph.normalize import normalize
from onnxpress.graph.opsets import with_opset
from onnxpress.graph.ports import input_specs
from onnxpress.graph.reading import read_model
from onnxpress.graph.writing import check_destination, draft, write
from onnxpress.precisions import FP32
from onnxpress.progress import Progress, silent
from onnxpress.quantization.settings import Settings
from onnxpress.results import OptimizeResult
from onnxpress.runtime.padding import PADDINGS_KEY
from onnxpress.runtime.sample import ARRAYS
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.verification import first_failed, none_failed
from onnxpress.targets import find_target

_GIVEN_FEEDS = 16


def optimize(
    model: PathLike,
    output: PathLike,
    *,
    target: str = "cpu",
    outputs: Names | None = None,
    keep_padding: bool = False,
    drop_padding: bool = False,
    data: Data | None = None,
    external_data: bool | None = None,
    progress: Progress = silent,
) -> OptimizeResult:
    """Rewrite the ONNX file `model` into `output`, and check the result against it.

    Every output keeps every value, unless `drop_padding` lets those at padded positions become zeros.
    The checks use random inputs; `data` adds real ones, as an .npz file or as mappings of arrays.
    """
    refuse_both_paddings(keep_padding, drop_padding)
    settings = Settings(FP32, find_target(target))
    progress("Reading the graph", None)
    source, path = read_model(as_path(model)), as_path(output)
    check_destination(path, source.files)
    normalize(source.model)
    keep_outputs(source.model, None if outputs is None else as_names(outputs))
    graph = with_opset(source.model, REWRITING_OPSET, "Rewriting")

    progress("Running the original", None)
    given = () if data is None else read_samples(data, ARRAYS, {}, _GIVEN_FEEDS).samples
    inputs, paddings = input_specs(graph), None if drop_padding else dict[str, float]()
    context = rewriting_context(settings.target, find_task("tensors"), keep_padding, drop_padding)
    # The scratch folder is beside the output, which has room for a model, and where the next run can clean it up.
    working = scratch_folder(path.with_name(f".{path.name}.onnxpress-scratch"))
    with explaining_writes(path), working as scratch, Sandbox() as sandbox:
        original = sandbox.open(as_path(model))
        trials = shape_trials(inputs, original, paddings=paddings) + odd_mask_trials(inputs, lambda: original, paddings)
        trials += [
            make_trial(f"sample {n}", sample.feed or {}, original, paddings) for n, sample in enumerate(given, 1)
        ]
        check = fp32_checker(Workbench(scratch, sandbox, settings.target), trials)
        rewritten = rewrite_checked(graph, context, check, progress)
    if failed := first_failed(rewritten.checks):
        raise OnnxpressError(
            f"Even without rewrites the converted graph fails the check at {failed.name} ({failed.note}), so nothing "
            f"was written. Export the model again with opset {REWRITING_OPSET} or later."
        )

    result = finished(rewritten.model, settings)[0]
    for old, new in zip(graph.graph.inputs, result.graph.inputs, strict=True):
        new.shape = old.shape  # restore the axis names that callers know
    result.metadata_props.update({PADDINGS_KEY: "dropped"} if drop_padding else {})
    file = draft(result, path, external_data, settings.target.max_file_bytes)
    write(file, source.files, on_share=lambda share: progress("Writing", share))
    with Sandbox() as sandbox:
        checks = check_file(trials, lambda: sandbox.open(file.path))
    notes = []
    if opset(result) != opset(source.model):
        notes.append(
            f"The opset went from {opset(source.model)} to {opset(result)}, the oldest with LayerNormalization."
        )
    if not any(check.passed for check in checks):
        notes.append("The result could not be checked. If the model needs real inputs, give some with --data.")
    passed = none_failed(checks) and any(check.passed for check in checks)
    return OptimizeResult(file.files, passed, source.size, file.size, rewritten.reports, tuple(checks), tuple(notes))
