"""Draw samples, and split them into calibration, validation and test sets."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxpress.data.built_in import built_in_samples, in_varied_light
from onnxpress.data.reading import Data, read_samples
from onnxpress.errors import OnnxpressError, check_range
from onnxpress.evaluation.dummy_inputs import DUMMY, feed_like, make_feed, unseen_cases
from onnxpress.evaluation.near_copies import distinct_samples
from onnxpress.evaluation.perturbing import perturbed
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.generation.decoder import Generator
from onnxpress.runtime.processors.generation import GeneratingProcessor
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Corpus, Kind, Sample, SampleSet

CONTINUED_TOKENS = 24
_MAX_SAMPLES = 100_000
_FEWEST_TO_SPLIT, _UNSEEN_EVERY = 8, 3
_GENERATED_REFERENCES = 2  # each answer is several times as long as the vocabulary
_LONG_CHARACTERS = 250  # well over the 32 tokens at which WebGPU turns to flash attention
_DUMMY_LENGTH, _DUMMY_SEEDS = 32, 4


@dataclass(frozen=True)
class Amounts:
    """How many samples each step takes: fewer of the kinds that cost more to run."""

    drawn: int  # from the user's data
    out_of_domain: int
    references: int
    timed: int
    to_prune: int  # drawn from the user's data with --prune
    fewest_to_prune: int


AMOUNTS = {
    **dict.fromkeys(
        (Kind.TEXT, Kind.PAIR, Kind.FEED),
        Amounts(drawn=256, out_of_domain=32, references=8, timed=32, to_prune=4000, fewest_to_prune=1000),
    ),
    Kind.IMAGE: Amounts(drawn=64, out_of_domain=6, references=3, timed=4, to_prune=1000, fewest_to_prune=300),
    Kind.AUDIO: Amounts(drawn=32, out_of_domain=6, references=3, timed=4, to_prune=1000, fewest_to_prune=300),
}


@dataclass(frozen=True)
class PruningSplit:
    fitting: Sequence[Sample]  # the pruned model is fitted to these
    selections: Sequence[Sequence[Sample]]  # the samples that choose the pruned size, and their perturbed copies
    perturbed_test: Sequence[Sample]


@dataclass(frozen=True)
class Split:
    origin: str
    calibration: list[Sample]
    validation: list[Sample]
    out_of_domain: list[Sample]  # built-in samples that calibration does not see
    test: list[Sample]
    references: list[Sample]  # never the user's
    tuned_on: int
    truncated: int  # how many of the samples are too long for the model
    notes: tuple[str, ...]
    pruning: PruningSplit | None = None
    corpus: Corpus | None = None  # tuning sees some of its documents, and none of its queries


def choose_samples(
    processor: Processor,
    inputs: Sequence[InputSpec],
    data: Data | None,
    columns: Mapping[str, str] | None,
    limit: int | None,
) -> SampleSet:
    """Draw samples from `data`. Without data, use the built-in ones, or random arrays for a model without a task."""
    check_range(limit, "--samples", 1, _MAX_SAMPLES)
    kind = processor.task.kind
    if data is not None:
        found = read_samples(data, processor.task.columns, columns or {}, limit or AMOUNTS[kind].drawn)
    elif columns:
        raise OnnxpressError("--column names a column of a data file. Give that file with --data.")
    elif kind is Kind.FEED:
        cases = unseen_cases(inputs, _DUMMY_LENGTH)
        feeds = [
            Sample(feed=make_feed(inputs, case, seed=seed)) for seed in range(1, _DUMMY_SEEDS + 1) for case in cases
        ]
        note = "The inputs were made up at random, so fidelity on real ones may differ. Give some with --data."
        found = SampleSet.numbered(feeds, DUMMY, notes=(note,))
    else:
        found = built_in_samples(kind)
        if kind is Kind.IMAGE:
            photos = in_varied_light(found.samples)
            found = SampleSet(tuple(photos), found.origin, len(photos))
    samples = tuple(processor.suited(sample) for sample in found.samples[:limit])
    return dataclasses.replace(found, samples=samples)


def split_samples(processor: Processor, inputs: Sequence[InputSpec], chosen: SampleSet) -> Split:
    """Split `chosen`, with onnxpress's own samples as a supplement or stand-in, and as the stored references."""
    kind = processor.task.kind
    ours = stored = choose_samples(processor, inputs, None, None, None)
    if kind is Kind.IMAGE:
        # The user's photographs show what light to expect, so built-in ones are darkened only if the user gave too few.
        stored = built_in_samples(Kind.IMAGE)
        ours = ours if chosen.built_in or _is_too_few(chosen) else stored
    ours_tuning, ours_rest = _halves(ours.samples)
    tuning, test = _halves(chosen.samples)
    notes = list(chosen.notes)
    if _is_too_few(chosen):
        tuning, test = [], list(chosen.samples)
        if chosen.origin == ours.origin:
            test = ours_rest[: len(test)]
        else:
            notes.append(f"There are too few samples to split, so tuning uses {ours.origin} ones, and yours test.")
    if chosen.available > len(chosen.samples):
        notes.append(f"{len(chosen.samples):,} of {chosen.available:,} samples were drawn; see --samples.")
    numbers = itertools.count()
    # Some validation samples are held out of calibration, to show how well it generalizes.
    validation = [
        processor.for_calibration(sample, next(numbers)) if index % _UNSEEN_EVERY else sample
        for index, sample in enumerate(tuning or ours_tuning)
    ]
    unseen = validation[::_UNSEEN_EVERY]
    calibration = [sample for index, sample in enumerate(validation) if index % _UNSEEN_EVERY]
    if kind is Kind.FEED:  # dummy inputs have other ranges than real ones, so they never calibrate
        calibration, out_of_domain = calibration if tuning and chosen.origin != ours.origin else [], []
    elif chosen.built_in or not tuning:
        out_of_domain = unseen
    else:  # built-in samples supplement the user's, so that the file also holds on other kinds of input
        calibration += [processor.for_calibration(sample, next(numbers)) for sample in ours_tuning]
        out_of_domain = ours_rest[: AMOUNTS[kind].out_of_domain]
    count = _GENERATED_REFERENCES if processor.generates else AMOUNTS[kind].references
    references = _with_a_long_one(_halves(stored.samples)[1], count)
    if kind is Kind.FEED and chosen.origin != ours.origin:  # the user's shapes are known to suit the model
        references = [Sample(feed=feed_like(inputs, sample.feed or {}, seed)) for seed, sample in enumerate(test[:3])]
    return Split(
        chosen.origin,
        calibration,
        validation,
        out_of_domain,
        test,
        references,
        len(tuning),
        count_truncated(processor, chosen.samples),
        tuple(notes),
    )


def split_for_pruning(processor: Processor, inputs: Sequence[InputSpec], chosen: SampleSet) -> Split:
    """Split the samples: half to refit, a quarter to choose the size (and to calibrate), and a quarter to test."""
    amounts, distinct = AMOUNTS[processor.task.kind], distinct_samples(chosen.samples)
    count, drawn = len(distinct), len(chosen.samples)
    notes = []
    if count < drawn:
        notes.append(f"{drawn - count:,} of {drawn:,} samples repeat another, or nearly, and were left out.")
    if count < amounts.fewest_to_prune:
        way_out = "Raise --samples." if chosen.available > drawn else "Give more; they need no labels."
        wanted = (
            f"--prune wants {amounts.to_prune:,} rows, and needs at least {amounts.fewest_to_prune:,} distinct ones"
        )
        raise OnnxpressError(" ".join([f"{wanted}, but has {count:,}.", *notes, way_out]))
    fitting, rest = _halves(distinct)
    selection, test = _halves(rest)
    if min(len(fitting) / 2, len(selection), len(test)) < amounts.fewest_to_prune / 8:
        raise OnnxpressError(
            "--prune needs more varied rows: those that share a text or a query cannot be split between fitting and "
            "testing. Give more different ones."
        )
    few = tuple(selection[:: -(-len(selection) // (amounts.drawn // 2))])
    split = split_samples(processor, inputs, SampleSet(few, chosen.origin, len(few), chosen.notes))
    if chosen.available > drawn:
        notes.append(f"{drawn:,} of {chosen.available:,} samples were drawn; see --samples.")
    if processor.task.kind is Kind.FEED:
        notes.append("Arrays cannot be perturbed, so rows that the model was trained on would flatter the pruned one.")
    harder, harder_test = (list(map(processor.suited, perturbed(part))) for part in (selection, test))
    return dataclasses.replace(
        split,
        test=test,
        tuned_on=count - len(test),
        truncated=count_truncated(processor, distinct),
        notes=(*split.notes, *notes),
        pruning=PruningSplit(fitting, list(filter(None, (selection, harder))), harder_test),
    )


def _is_too_few(chosen: SampleSet) -> bool:
    return len(chosen.samples) < _FEWEST_TO_SPLIT or not _halves(chosen.samples)[1]


def _with_a_long_one(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Take `count` samples, the last a long text if there is one: engines use other kernels for long inputs."""
    long = (s for s in samples[count - 1 :] if len(s.text or "") + len(s.text_pair or "") >= _LONG_CHARACTERS)
    return [*samples[: count - 1], *itertools.islice(itertools.chain(long, samples[count - 1 :]), 1)]


def _halves(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Split `samples` in two. Those with the same text, such as one query's documents, stay on one side."""
    sides: dict[object, int] = {}
    halves: tuple[list[Sample], list[Sample]] = ([], [])
    for sample in samples:
        key = sample.text or sample.id
        halves[sides.setdefault(key, len(sides) % 2)].append(sample)
    return halves


def fingerprint(processor: Processor, samples: Sequence[Sample]) -> str:
    """Return a SHA-256 hash of the samples after preprocessing."""
    digest = hashlib.sha256()
    for batch in processor.batches(samples, size=1):
        for name in sorted(batch.feed):
            digest.update(batch.feed[name].tobytes())
    return digest.hexdigest()


def count_truncated(processor: Processor, samples: Sequence[Sample]) -> int:
    return sum(map(processor.is_truncated, samples))


def with_continuations(
    processor: Processor, original: object, samples: Sequence[Sample], tokens: int = CONTINUED_TOKENS
) -> list[Sample]:
    """Add to each sample the continuation that the original generates, if the model is generative."""
    if not isinstance(processor, GeneratingProcessor) or not isinstance(original, Generator):
        return list(samples)
    return processor.continued(original, samples, tokens)
