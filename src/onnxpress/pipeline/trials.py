"""The inputs at unseen shapes on which a rewritten graph must match the original."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from onnxpress.graph.ports import InputSpec
from onnxpress.measure.checks import CLOSE_DB, Trial, make_trial, only_outputs, output_db
from onnxpress.measure.made_up import Case, make_feed, unseen_cases
from onnxpress.measure.padded_reads import with_an_answer
from onnxpress.sources.export import Export
from onnxpress.sources.source import Source
from onnxpress.tasks.encoding.text import USUAL_MAX_LENGTH, TextEncoder
from onnxpress.tasks.frontend import Runner
from onnxpress.tasks.padding import Paddings

_LONG, _FAR_POSITION = 256, 7000


def original_runner(source: Source, outputs: Sequence[str] | None, open_file: Callable[[Path], Runner]) -> Runner:
    run = open_file(source.run) if isinstance(source.run, Path) else source.run
    return only_outputs(run, outputs) if outputs else run


def source_trials(source: Source, export: Export, original: Runner, longest: int = sys.maxsize) -> list[Trial]:
    if feeds := source.frontend.feeder.trial_feeds():
        return [make_trial(name, feed, original) for name, feed in feeds.items()]
    encoder, usual_longest, pad_id = source.frontend.encoder, USUAL_MAX_LENGTH, None
    if isinstance(encoder, TextEncoder):
        text = encoder.settings
        longest = min(longest, text.model_max_length or longest)
        usual_longest, pad_id = text.model_max_length or text.max_length, text.pad_id
    breaking = {Case.of(source.inputs, item.broken_at): item.description for item in reversed(export.assumptions())}
    suspects = {case: description for case, description in reversed(breaking.items()) if case.length <= longest}
    paddings = source.frontend.paddings
    trials = shape_trials(source.inputs, original, min(usual_longest, longest), pad_id, paddings, suspects)
    return trials + [
        make_trial("the example inputs", feed, original, paddings) for feed in filter(None, [source.example])
    ]


def shape_trials(
    inputs: Sequence[InputSpec],
    original: Runner,
    max_length: int = USUAL_MAX_LENGTH,
    pad_id: int | None = None,
    paddings: Paddings | None = None,
    suspects: Mapping[Case, str] = MappingProxyType({}),
) -> list[Trial]:
    """`suspects` are the shapes that break an assumption of the trace, each with that assumption."""

    def trial_at(case: Case) -> Trial:
        feed = make_feed(inputs, case, pad_id)
        trial = make_trial(case.describe(inputs), feed, original, paddings, suspects.get(case, ""))
        return dataclasses.replace(with_an_answer(trial, original), is_long=case.length >= _LONG)

    cases = unseen_cases(inputs, max_length)
    usual, further = [*map(trial_at, cases)], (trial_at(case) for case in suspects if case not in cases)
    # Where the original refuses the other side too, the assumption is only the model's own limit.
    trials = [trial for trial in further if trial.expected is not None] + usual
    if "position_ids" in (feed := usual[min(1, len(usual) - 1)].feed):
        shifted = {**feed, "position_ids": feed["position_ids"] + _FAR_POSITION}
        far = make_trial(f"positions from {_FAR_POSITION:,}", shifted, original, paddings)
        trials += [dataclasses.replace(far, is_long=True)] * (far.expected is not None)
    sound = next((trial for trial in usual[1:] + usual[:1] if trial.expected), None)
    if sound is not None and sound.expected is not None:
        again = original(sound.feed)
        if any(output_db(array, again[name], sound.feed) < CLOSE_DB for name, array in sound.expected.items()):
            return [Trial(trial.name, trial.feed, None, "the original's answers are random") for trial in trials]
    return trials
