"""Hold some models to a reference's answers, on the user's samples or on ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxpress.data.reading import Data
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import CLOSE_DB, ONLY_RANDOM_INPUTS, only_outputs
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.fidelity import LabelScorer, Reference
from onnxpress.evaluation.memory import held_bytes, total_memory
from onnxpress.evaluation.sampling import choose_samples, count_truncated, with_continuations
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.loaded_models import LoadedModel, bundle_files, first_bundle, like_bundle, load_any
from onnxpress.pipeline.module_arguments import for_other_model
from onnxpress.precisions import find_precision
from onnxpress.progress import Progress
from onnxpress.results import Check, Comparison, VerifyResult
from onnxpress.runtime.bundle import Bundle
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.sandbox import CrashError, Sandbox
from onnxpress.runtime.verification import overall


@dataclass(frozen=True)
class Terms:
    """What the candidates are run on, where, and how close they must come."""

    data: Data | None
    columns: Mapping[str, str]
    samples: int | None
    min_agreement: float | None
    providers: tuple[str, ...]
    threads: int | None


def compare(
    request: SourceOptions, candidates: Sequence[str], bundle: Bundle | None, terms: Terms, progress: Progress
) -> VerifyResult:
    """`request` is for the reference. `bundle` is the one that any of the models belongs to."""
    progress("Loading the models", None)
    request = dataclasses.replace(request, held_bytes=held_bytes(total_memory()))
    reference = load_any(request)
    for_others = dataclasses.replace(request, revision=None, module=for_other_model(request.module))
    models = [load_any(like_bundle(dataclasses.replace(for_others, model=name), bundle)) for name in candidates]
    shared = _shared_outputs(reference, models)
    # A bundle knows the user's names for the labels.
    processors = [*([bundle.processor()] if bundle else []), *(model.processor for model in (reference, *models))]
    processor = next((item for item in processors if item.task.kind is not Kind.FEED), None)
    # If any of them dropped its padding, that one knows which positions to leave out.
    processor = processor or next((item for item in processors if item.paddings != {}), reference.processor)
    if bundle and any(model.pruned for model in bundle.manifest.models.values()):
        processor = processor.for_pruning()
    chosen = choose_samples(processor, reference.inputs, terms.data, terms.columns, terms.samples)

    checks, comparisons = list[Check](), list[Comparison]()
    with Sandbox() as sandbox:
        progress(f"Running {reference.name}", None)
        opened = reference.open((), terms.threads, sandbox.open)
        original = only_outputs(opened, shared)
        expected = Reference.of(original, processor, with_continuations(processor, opened, chosen.samples))
        scorer = LabelScorer(original, expected)
        for model in models:
            progress(f"Running {model.name}", None)
            try:
                run = only_outputs(model.open(terms.providers, terms.threads, sandbox.open), shared)
                answers = expected.answers(run)
            except CrashError as error:
                checks.append(Check(model.name, False, note=str(error)))
                continue
            budget = processor.metric.budget(len(chosen.samples), _leeway(model, bundle), terms.min_agreement)
            fidelity = expected.fidelity(answers, budget)
            fidelity = dataclasses.replace(fidelity, score=scorer.score(run, answers))
            is_unproven = fidelity.met and chosen.origin == DUMMY and fidelity.db < CLOSE_DB
            checks += [ONLY_RANDOM_INPUTS] * is_unproven
            comparisons.append(Comparison(reference.name, model.name, None if is_unproven else fidelity.met, fidelity))
    cut = count_truncated(processor, chosen.samples)
    drawn = f"Samples: {len(chosen.samples)}, {chosen.origin}{f'; {cut} truncated' if cut else ''}."
    notes = tuple(filter(None, (drawn, *chosen.notes, scorer.note)))
    passed = overall([item.passed for items in (checks, comparisons) for item in items])
    return VerifyResult(passed, tuple(dict.fromkeys(checks)), tuple(comparisons), notes)


def _shared_outputs(reference: LoadedModel, models: Sequence[LoadedModel]) -> set[str]:
    """Only outputs that every model has can be compared."""
    if len({model.processor.generates for model in (reference, *models)}) > 1:
        raise OnnxpressError("A model that generates can be compared only with a bundle or a checkpoint that does too.")
    shared = set(reference.outputs).intersection(*(model.outputs for model in models))
    if not shared:
        raise OnnxpressError(
            f"The models have no output in common; {reference.name} has {', '.join(reference.outputs)}."
        )
    return shared


def _leeway(model: LoadedModel, bundle: Bundle | None) -> float:
    """A bundle's file is held to the default that it was built to."""
    own = [name for name in bundle.manifest.models if model.model == bundle.model_path(name)] if bundle else []
    return find_precision(own[0]).leeway if own else 1


def compare_two(options: SourceOptions, candidate: str, terms: Terms, progress: Progress) -> VerifyResult:
    bundle = first_bundle([candidate, options.model])
    return compare(like_bundle(options, bundle), bundle_files(candidate), bundle, terms, progress)


def compare_with_own_reference(
    options: SourceOptions, bundle: Bundle, terms: Terms, progress: Progress
) -> VerifyResult:
    reference = _own_reference(options, bundle)
    files = [file for file in bundle_files(options.model) if file != reference.model]
    return compare(reference, files, bundle, terms, progress)


def _own_reference(request: SourceOptions, bundle: Bundle) -> SourceOptions:
    """The bundle's fp32 file, or else its source."""
    manifest = bundle.manifest
    if "fp32" in manifest.models and len(manifest.models) > 1 and not manifest.models["fp32"].pruned:
        return dataclasses.replace(request, model=str(bundle.model_path("fp32")))
    if manifest.revision is None:
        raise OnnxpressError(
            f"{bundle.folder} has no whole fp32 file to compare with, and its source was not on the Hub. "
            f"Name the original: onnxpress verify ORIGINAL {bundle.folder} --data ..."
        )
    return like_bundle(dataclasses.replace(request, model=manifest.source, revision=manifest.revision), bundle)
