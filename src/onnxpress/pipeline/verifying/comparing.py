"""Hold some models to a reference's answers, on the user's samples or on ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxpress.bundle.reading import Bundle
from onnxpress.errors import OnnxpressError
from onnxpress.measure.checks import CLOSE_DB, ONLY_RANDOM_INPUTS, only_outputs, overall
from onnxpress.measure.fidelity import Examiner, Judge
from onnxpress.measure.isolation import CrashError, Sandbox
from onnxpress.measure.made_up import MADE_UP
from onnxpress.measure.memory import held_bytes, total_memory
from onnxpress.pipeline.continuing import with_continuations
from onnxpress.pipeline.module_arguments import for_other_model
from onnxpress.pipeline.sampling import choose_samples
from onnxpress.pipeline.subjects import Subject, like_bundle, open_subject
from onnxpress.precisions import find_precision
from onnxpress.progress import Progress
from onnxpress.results import Check, Comparison, VerifyResult
from onnxpress.samples.reading import Data
from onnxpress.samples.sample import Kind
from onnxpress.sources.source import SourceRequest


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
    request: SourceRequest, candidates: Sequence[str], bundle: Bundle | None, terms: Terms, progress: Progress
) -> VerifyResult:
    """`request` is for the reference. `bundle` is the one that any of the models belongs to."""
    progress("Loading the models", None)
    request = dataclasses.replace(request, held_bytes=held_bytes(total_memory()))
    reference = open_subject(request)
    for_others = dataclasses.replace(request, revision=None, module=for_other_model(request.module))
    subjects = [open_subject(like_bundle(dataclasses.replace(for_others, model=name), bundle)) for name in candidates]
    shared = _shared_outputs(reference, subjects)
    # A bundle knows the user's names for the labels.
    frontends = [*([bundle.frontend()] if bundle else []), *(subject.frontend for subject in (reference, *subjects))]
    frontend = next((item for item in frontends if item.task.kind is not Kind.FEED), None)
    # If any of them dropped its padding, that one knows which positions to leave out.
    frontend = frontend or next((item for item in frontends if item.paddings != {}), reference.frontend)
    chosen = choose_samples(frontend, reference.inputs, terms.data, terms.columns, terms.samples)

    checks, comparisons = list[Check](), list[Comparison]()
    with Sandbox() as sandbox:
        progress(f"Running {reference.name}", None)
        opened = reference.open((), terms.threads, sandbox.open)
        original = only_outputs(opened, shared)
        judge = Judge.of(original, frontend, with_continuations(frontend, opened, chosen.samples))
        examiner = Examiner(original, judge)
        for subject in subjects:
            progress(f"Running {subject.name}", None)
            try:
                run = only_outputs(subject.open(terms.providers, terms.threads, sandbox.open), shared)
                answers = judge.answers(run)
            except CrashError as error:
                checks.append(Check(subject.name, False, note=str(error)))
                continue
            usual = frontend.task.default_budget(len(chosen.samples), _leeway(subject, bundle))
            fidelity = judge.fidelity(answers, usual if terms.min_agreement is None else terms.min_agreement)
            fidelity = dataclasses.replace(fidelity, score=examiner.score(run, answers))
            is_unproven = fidelity.met and chosen.origin == MADE_UP and fidelity.db < CLOSE_DB
            checks += [ONLY_RANDOM_INPUTS] * is_unproven
            comparisons.append(
                Comparison(reference.name, subject.name, None if is_unproven else fidelity.met, fidelity)
            )
    cut = frontend.count_truncated(chosen.samples)
    drawn = f"Samples: {len(chosen.samples)}, {chosen.origin}{f'; {cut} truncated' if cut else ''}."
    notes = tuple(filter(None, (drawn, *chosen.notes, examiner.note)))
    passed = overall([item.passed for items in (checks, comparisons) for item in items])
    return VerifyResult(passed, tuple(dict.fromkeys(checks)), tuple(comparisons), notes)


def _shared_outputs(reference: Subject, subjects: Sequence[Subject]) -> set[str]:
    """Only outputs that every model has can be compared."""
    if len({subject.frontend.task.generates for subject in (reference, *subjects)}) > 1:
        raise OnnxpressError("A model that generates can be compared only with a bundle or a checkpoint that does too.")
    shared = set(reference.outputs).intersection(*(subject.outputs for subject in subjects))
    if not shared:
        raise OnnxpressError(
            f"The models have no output in common; {reference.name} has {', '.join(reference.outputs)}."
        )
    return shared


def _leeway(subject: Subject, bundle: Bundle | None) -> float:
    """A bundle's file is held to the default that it was built to."""
    own = [name for name in bundle.manifest.models if subject.model == bundle.model_path(name)] if bundle else []
    return find_precision(own[0]).leeway if own else 1
