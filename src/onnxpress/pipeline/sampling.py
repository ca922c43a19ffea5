"""Choose the samples for a job, and keep those that judge apart from those that tune."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxpress.errors import OnnxpressError, check_range
from onnxpress.graph.ports import InputSpec
from onnxpress.measure.made_up import feed_like, make_feed, unseen_cases
from onnxpress.samples.built_in import built_in_samples
from onnxpress.samples.lighting import in_varied_light
from onnxpress.samples.reading import Data, read_samples
from onnxpress.samples.sample import Kind, Sample, SampleSet
from onnxpress.tasks.frontend import Frontend

_MAX_SAMPLES = 100_000
_FEWEST_TO_SPLIT, _UNSEEN_EVERY = 8, 3
_GENERATED_REFERENCES = 2  # each answer is several times as long as the vocabulary
_LONG_CHARACTERS = 250  # well over the 32 tokens at which WebGPU turns to flash attention
_MADE_UP_LENGTH, _MADE_UP_SEEDS = 32, 4


@dataclass(frozen=True)
class Amounts:
    """How many samples each step takes: fewer of the kinds that cost more to run."""

    drawn: int  # from the user's data
    unlike: int
    references: int
    timed: int


AMOUNTS = {
    **dict.fromkeys((Kind.TEXT, Kind.PAIR, Kind.FEED), Amounts(drawn=256, unlike=32, references=8, timed=32)),
    Kind.IMAGE: Amounts(drawn=64, unlike=6, references=3, timed=4),
    Kind.AUDIO: Amounts(drawn=32, unlike=6, references=3, timed=4),
}


@dataclass(frozen=True)
class Split:
    origin: str
    calibration: list[Sample]
    steering: list[Sample]
    unlike: list[Sample]  # built-in samples that calibration does not see
    held_out: list[Sample]
    references: list[Sample]  # never the user's
    tuned_on: int
    notes: tuple[str, ...]


def choose_samples(
    frontend: Frontend,
    inputs: Sequence[InputSpec],
    data: Data | None,
    columns: Mapping[str, str] | None,
    limit: int | None,
) -> SampleSet:
    """The user's samples if there are any, else ours."""
    check_range(limit, "--samples", 1, _MAX_SAMPLES)
    kind = frontend.task.kind
    if data is not None:
        found = read_samples(data, kind, columns or {}, limit or AMOUNTS[kind].drawn)
    elif columns:
        raise OnnxpressError("--column names a column of a data file. Give that file with --data.")
    elif kind is Kind.FEED:
        cases = unseen_cases(inputs, _MADE_UP_LENGTH)
        feeds = [
            Sample(feed=make_feed(inputs, case, seed=seed)) for seed in range(1, _MADE_UP_SEEDS + 1) for case in cases
        ]
        note = "The inputs were made up at random, so fidelity on real ones may differ. Give some with --data."
        found = SampleSet(tuple(feeds), "made-up", len(feeds), (note,))
    else:
        found = built_in_samples(kind)
        if kind is Kind.IMAGE:
            photos = in_varied_light(found.samples)
            found = SampleSet(tuple(photos), found.origin, len(photos))
    samples = tuple(frontend.feeder.suited(sample) for sample in found.samples[:limit])
    return SampleSet(samples, found.origin, found.available, found.notes)


def split_samples(
    frontend: Frontend, inputs: Sequence[InputSpec], chosen: SampleSet, replayed: Collection[str] = ()
) -> Split:
    """`replayed` are the fingerprints in the plans that `--plan` gave."""
    if frontend.task.kind is not Kind.IMAGE:
        return _split(frontend, inputs, chosen, choose_samples(frontend, inputs, None, None, None))
    photos = built_in_samples(Kind.IMAGE)
    unvaried = dataclasses.replace(photos, samples=photos.samples[: len(chosen.samples)]) if chosen.built_in else chosen
    in_own_light = _split(frontend, inputs, unvaried, photos)
    if in_own_light.tuned_on and not chosen.built_in:  # the user's photographs show what light to expect
        return in_own_light
    split = _split(frontend, inputs, chosen, choose_samples(frontend, inputs, None, None, None))
    if not replayed or fingerprint(frontend, in_own_light.calibration) not in replayed:
        return dataclasses.replace(split, references=in_own_light.references)
    note = "The plan was tuned on photographs in good light only. Build without --plan to tune on dark ones too."
    return dataclasses.replace(in_own_light, held_out=split.held_out, notes=(*split.notes, note))


def _split(frontend: Frontend, inputs: Sequence[InputSpec], chosen: SampleSet, ours: SampleSet) -> Split:
    kind = frontend.task.kind
    ours_tuning, ours_rest = _halves(ours.samples)
    tuning, held_out = _halves(chosen.samples)
    notes = list(chosen.notes)
    if len(chosen.samples) < _FEWEST_TO_SPLIT or not held_out:
        tuning, held_out = [], list(chosen.samples)
        if chosen.origin == ours.origin:
            held_out = ours_rest[: len(held_out)]
        else:
            notes.append(f"There are too few samples to share out, so {ours.origin} ones tune and yours judge.")
    if chosen.available > len(chosen.samples):
        notes.append(f"{len(chosen.samples):,} of {chosen.available:,} samples were drawn; see --samples.")
    numbers = itertools.count()
    # A part of the steering samples stays out of calibration, to show how well that carries over.
    steering = [
        frontend.feeder.for_calibration(sample, next(numbers)) if index % _UNSEEN_EVERY else sample
        for index, sample in enumerate(tuning or ours_tuning)
    ]
    unseen = steering[::_UNSEEN_EVERY]
    calibration = [sample for index, sample in enumerate(steering) if index % _UNSEEN_EVERY]
    if kind is Kind.FEED:  # made-up inputs would calibrate for a world that does not exist
        calibration, unlike = calibration if tuning and chosen.origin != ours.origin else [], []
    elif chosen.built_in or not tuning:
        unlike = unseen
    else:  # ours widen the user's, so that the file also holds on inputs unlike theirs
        calibration += [frontend.feeder.for_calibration(sample, next(numbers)) for sample in ours_tuning]
        unlike = ours_rest[: AMOUNTS[kind].unlike]
    references = _with_a_long_one(
        ours_rest, _GENERATED_REFERENCES if frontend.task.generates else AMOUNTS[kind].references
    )
    if kind is Kind.FEED and chosen.origin != ours.origin:  # the user's shapes are known to suit the model
        references = [
            Sample(feed=feed_like(inputs, sample.feed or {}, seed)) for seed, sample in enumerate(held_out[:3])
        ]
    return Split(chosen.origin, calibration, steering, unlike, held_out, references, len(tuning), tuple(notes))


def _with_a_long_one(samples: Sequence[Sample], count: int) -> list[Sample]:
    """The first few, the last of them a long text: engines change kernels with the length, and some get those wrong."""
    long = (s for s in samples[count - 1 :] if len(s.text or "") + len(s.text_pair or "") >= _LONG_CHARACTERS)
    return [*samples[: count - 1], *itertools.islice(itertools.chain(long, samples[count - 1 :]), 1)]


def _halves(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Samples with the same text, such as one query's documents, stay on one side."""
    sides: dict[object, int] = {}
    halves: tuple[list[Sample], list[Sample]] = ([], [])
    for sample in samples:
        key = sample.text or id(sample)
        halves[sides.setdefault(key, len(sides) % 2)].append(sample)
    return halves


def fingerprint(frontend: Frontend, samples: Sequence[Sample]) -> str:
    """Of the samples as the model sees them."""
    digest = hashlib.sha256()
    for batch in frontend.batches(samples, size=1):
        for name in sorted(batch.feed):
            digest.update(batch.feed[name].tobytes())
    return digest.hexdigest()
