"""The labels that a zero-shot bundle chooses among by default: the user's, else the data's, else ours."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from onnxpress.json_files import read_json
from onnxpress.samples.sample import SampleSet
from onnxpress.sources.config import write_config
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

    def save_files(bundle: Path) -> None:
        source.save_files(bundle)
        write_config(bundle, read_json(bundle / "config.json"), labels)

    feeder = copy.copy(frontend.feeder)
    feeder.candidates = labels
    note = f"The candidate labels are the {len(labels)} in the samples, and config.json lists them; see --labels."
    return dataclasses.replace(
        source,
        frontend=Frontend(frontend.task, feeder, labels, frontend.vocabulary.independent),
        save_files=save_files,
        notes=(*source.notes, note),
    )
