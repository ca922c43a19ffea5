"""The labels that a zero-shot model is judged on: those given, else the data's, else ours. The data's are not saved."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence

from onnxpress.pipeline.sampling import Split
from onnxpress.samples.sample import SampleSet
from onnxpress.sources.source import Source
from onnxpress.tasks.feeding.towers import MAX_CANDIDATES, TowersFeeder
from onnxpress.tasks.frontend import Frontend


def with_candidates(source: Source, given: Sequence[str] | None, chosen: SampleSet) -> Source:
    """`source` with the data's labels as its candidates, if it takes any and none were given."""
    frontend = source.frontend
    if given is not None or not isinstance(frontend.feeder, TowersFeeder):
        return source
    # Labels are matched in any letter case, so two spellings of one would be a tie that only one of them wins.
    names = {sample.label.casefold(): sample.label for sample in reversed(chosen.samples) if sample.label}
    labels = tuple(sorted(names.values()))
    if not 2 <= len(labels) <= MAX_CANDIDATES or any(map(str.isdecimal, labels)):
        why = f", since the data's labels are not 2 to {MAX_CANDIDATES:,} names" if labels else ""
        note = f"The candidate labels are built-in ones{why}. Choose others with --labels, here or in `run`."
        return dataclasses.replace(source, notes=(*source.notes, note))

    feeder = copy.copy(frontend.feeder)
    feeder.candidates = labels
    note = (
        f"It was judged on the {len(labels)} labels in the samples, which the bundle does not keep: its own candidates "
        "are built-in ones. Name yours with --labels, here or in `run`."
    )
    judged = Frontend(frontend.task, feeder, labels, frontend.vocabulary.independent)
    return dataclasses.replace(source, frontend=judged, notes=(*source.notes, note))


def with_saved_candidates(split: Split, saved: Frontend) -> Split:
    """The reference answers go into the bundle, so they are for the candidates of `saved`, which it will have."""
    if not isinstance(saved.feeder, TowersFeeder):
        return split
    references = [dataclasses.replace(sample, candidates=saved.feeder.candidates) for sample in split.references]
    return dataclasses.replace(split, references=references)
