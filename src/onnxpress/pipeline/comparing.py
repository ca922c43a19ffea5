"""Compare models with a reference model for `verify`, on the user's samples or on built-in ones."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxpress.data.reading import Data
from onnxpress.data.stored_vectors import read_stored_vectors
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import only_outputs
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.memory import held_bytes, total_memory
from onnxpress.evaluation.pairing import Pairing, Side
from onnxpress.evaluation.retrieval import Searcher, why_no_search
from onnxpress.evaluation.sampling import choose_samples, count_truncated, with_continuations
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.loaded_models import (
    EACH_ENGINE,
    LoadedModel,
    files_as_loaded,
    first_bundle,
    for_task_of,
    like_bundle,
    load_any,
)
from onnxpress.precisions import find_precision
from onnxpress.progress import Progress
from onnxpress.results import Check, Comparison, VerifyResult
from onnxpress.runtime.bundle import Bundle
from onnxpress.runtime.processors.candidates import CandidatesProcessor, candidates_in
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.sandbox import CrashError, Sandbox
from onnxpress.runtime.tensors import Runner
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
    min_overlap: float | None
    vectors: Path | None  # the user's stored vectors of the documents


def compare(
    request: SourceOptions,
    candidates: Sequence[str],
    bundle: Bundle | None,
    terms: Terms,
    progress: Progress,
    departs: bool = False,
) -> VerifyResult:
    """Compare each of `candidates` with the reference in `request`. `bundle` is the bundle of any one of them.

    `departs` says that the reference stands in for a checkpoint, but has build options that change its answers.
    """
    progress("Loading the models", None)
    request = dataclasses.replace(request, held_bytes=held_bytes(total_memory()))
    reference = load_any(request)
    module = request.module and dataclasses.replace(request.module, instance=None)
    for_others = dataclasses.replace(request, revision=None, module=module)
    models = [load_any(for_task_of(dataclasses.replace(for_others, model=name), bundle)) for name in candidates]
    judge, lent_outputs = _judge(reference, models), _outputs_in_common(reference, models)
    chosen = choose_samples(judge, reference.inputs, terms.data, terms.columns, terms.samples)
    # A zero-shot model is tested on the data's labels unless it was built with labels of its own, as in `build`.
    if isinstance(judge, CandidatesProcessor) and judge.has_built_in_labels:
        judge = judge.with_labels(candidates_in(chosen.samples) or judge.labels)
    cut = count_truncated(judge, chosen.samples)
    notes = [f"Samples: {len(chosen.samples)}, {chosen.origin}{f'; {cut} truncated' if cut else ''}.", *chosen.notes]
    notes.append(why_not := why_no_search(chosen.corpus, terms.min_overlap is not None or terms.vectors is not None))
    corpus = None if why_not else chosen.corpus
    if terms.vectors and not judge.task.pools:
        raise OnnxpressError(f"--vectors takes one dense vector a document, which {judge.task.name} does not give.")
    stored = read_stored_vectors(terms.vectors, corpus) if terms.vectors and corpus else None

    def side(model: LoadedModel, run: Runner) -> Side:
        is_bare = model.processor.task.kind is Kind.FEED
        if is_bare and judge.task.kind is not Kind.FEED:
            notes.append(
                f"{model.name} has no tokenizer or preprocessor of its own, so it was given the other's inputs."
            )
        run = only_outputs(run, lent_outputs) if lent_outputs else run
        return Side(model.name, run, judge if is_bare else model.processor, None if is_bare else model.settings)

    checks, comparisons = list[Check](), list[Comparison]()
    with Sandbox() as sandbox:
        progress(f"Running {reference.name}", None)
        opened = reference.open((), terms.threads, sandbox.open)
        samples = with_continuations(reference.processor, opened, chosen.samples)
        first = side(reference, opened)
        searcher = Searcher(corpus, first.processor, first.run, terms.min_overlap, stored, departs) if corpus else None
        pairing = Pairing(first, judge, samples, chosen.origin == DUMMY, searcher)
        for model in models:
            progress(f"Running {model.name}", None)
            try:
                candidate = side(model, model.open(terms.providers, terms.threads, sandbox.open))
                found, further = pairing.compare(candidate, _leeway(model), terms.min_agreement)
            except CrashError as error:
                found, further = [], [Check(model.name, False, note=str(error))]
            comparisons, checks = comparisons + found, checks + further
    passed = overall([item.passed for items in (checks, comparisons) for item in items])
    distinct_notes = tuple(dict.fromkeys(filter(None, (*notes, pairing.scorer.note))))
    return VerifyResult(passed, tuple(dict.fromkeys(checks)), tuple(comparisons), distinct_notes)


def _judge(reference: LoadedModel, models: Sequence[LoadedModel]) -> Processor:
    """Return the processor that chooses the samples and the metric. A bundle's wins, as it has the user's labels."""
    if len({model.processor.generates for model in (reference, *models)}) > 1:
        raise OnnxpressError("A model that generates can be compared only with a bundle or a checkpoint that does too.")
    ordered = sorted(
        (*models, reference), key=lambda model: (model.bundle is None, model.bundle is None and model is not reference)
    )
    with_task = [model.processor for model in ordered if model.processor.task.kind is not Kind.FEED]
    if len(tasks := sorted({processor.task.name for processor in with_task})) > 1:
        raise OnnxpressError(f"The models have different tasks, {' and '.join(tasks)}. Compare two of one --task.")
    # If a model dropped its padding, its processor knows which positions to leave out.
    padded = (model.processor for model in ordered if model.processor.paddings != {})
    judge = next(itertools.chain(with_task, padded), reference.processor)
    entries = [entry for model in ordered if model.bundle for entry in model.bundle.manifest.models.values()]
    return judge.for_pruning() if any(entry.pruned for entry in entries) else judge


def _outputs_in_common(reference: LoadedModel, models: Sequence[LoadedModel]) -> set[str] | None:
    """Return the outputs that all the models share, or None if each has the outputs that its own task needs."""

    def answers_alone(model: LoadedModel) -> bool:
        task = model.processor.task
        return task.kind is not Kind.FEED and (model.bundle is not None or set(task.outputs[-1:]) <= set(model.outputs))

    if all(map(answers_alone, (reference, *models))):
        return None
    if not (shared := set(reference.outputs).intersection(*(model.outputs for model in models))):
        raise OnnxpressError(
            f"The models have no output in common; {reference.name} has {', '.join(reference.outputs)}."
        )
    return shared


def _leeway(model: LoadedModel) -> float:
    """Return the budget's leeway: that of the file's precision if the model is in a bundle, and otherwise 1."""
    bundle = model.bundle
    own = [name for name in bundle.manifest.models if model.model == bundle.model_path(name)] if bundle else []
    return find_precision(own[0]).leeway if own else 1


def compare_two(options: SourceOptions, candidate: str, terms: Terms, progress: Progress) -> VerifyResult:
    bundle = first_bundle([candidate, options.model])
    files = files_as_loaded(candidate, terms.providers, EACH_ENGINE)
    return compare(for_task_of(options, bundle), files, bundle, terms, progress)


def compare_with_own_reference(
    options: SourceOptions, bundle: Bundle, terms: Terms, progress: Progress
) -> VerifyResult:
    reference = _own_reference(options, bundle)
    files = [file for file in files_as_loaded(options.model, terms.providers, EACH_ENGINE) if file != reference.model]
    return compare(reference, files, bundle, terms, progress, bool(bundle.manifest.result.get("departures")))


def _own_reference(request: SourceOptions, bundle: Bundle) -> SourceOptions:
    """Choose the reference for a bundle: its fp32 file if that is whole, or else its source model on the Hub."""
    manifest = bundle.manifest
    is_trimmed = manifest.text is not None and manifest.text.alphabet is not None
    if "fp32" in manifest.models and len(manifest.models) > 1 and not (manifest.models["fp32"].pruned or is_trimmed):
        return dataclasses.replace(request, model=str(bundle.model_path("fp32")))
    if manifest.revision is None:
        raise OnnxpressError(
            f"{bundle.folder} has no whole fp32 file to compare with, and its source was not on the Hub. "
            f"Name the original: onnxpress verify ORIGINAL {bundle.folder} --data ..."
        )
    return like_bundle(dataclasses.replace(request, model=manifest.source, revision=manifest.revision), bundle)
