"""The inputs at unseen shapes on which a rewritten graph must match the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from onnxpress.graph.ports import InputSpec
from onnxpress.measure.checks import CLOSE_DB, Trial, make_trial, only_outputs, output_db
from onnxpress.measure.feeds import LONGEST_CHECK, make_feed, unseen_cases
from onnxpress.sources.source import Source
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.frontend import Runner

_USUAL_MAX_LENGTH = 512


def original_runner(source: Source, outputs: Sequence[str] | None, open_file: Callable[[Path], Runner]) -> Runner:
    run = open_file(source.run) if isinstance(source.run, Path) else source.run
    return only_outputs(run, outputs) if outputs else run


def source_trials(source: Source, original: Runner, longest: int = LONGEST_CHECK) -> list[Trial]:
    if feeds := source.frontend.feeder.trial_feeds():
        return [make_trial(name, feed, original) for name, feed in feeds.items()]
    if not isinstance(source.frontend.encoder, TextEncoder):
        return shape_trials(source.inputs, original)
    settings = source.frontend.encoder.settings
    return shape_trials(
        source.inputs, original, min(settings.model_max_length or settings.max_length, longest), settings.pad_id
    )


def shape_trials(
    inputs: Sequence[InputSpec], original: Runner, max_length: int = _USUAL_MAX_LENGTH, pad_id: int | None = None
) -> list[Trial]:
    cases = unseen_cases(inputs, max_length)
    trials = [make_trial(case.describe(inputs), make_feed(inputs, case, pad_id), original) for case in cases]
    sound = next((trial for trial in trials[1:] + trials[:1] if trial.expected), None)
    if sound is not None and sound.expected is not None:
        again = original(sound.feed)
        if any(output_db(array, again[name], sound.feed) < CLOSE_DB for name, array in sound.expected.items()):
            return [Trial(trial.name, trial.feed, None, "the original's answers are random") for trial in trials]
    return trials
