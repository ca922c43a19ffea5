"""The inputs at unseen shapes on which a rewritten graph must match the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from onnxpress.graph.ports import InputSpec
from onnxpress.measure.checks import CLOSE_DB, Trial, make_trial, only_outputs, output_db
from onnxpress.measure.feeds import LONGEST_CHECK, Case, make_feed, unseen_cases
from onnxpress.measure.padded_reads import with_an_answer
from onnxpress.sources.source import Source
from onnxpress.tasks.encoding.text import USUAL_MAX_LENGTH, TextEncoder
from onnxpress.tasks.frontend import Runner
from onnxpress.tasks.padding import Paddings


def original_runner(source: Source, outputs: Sequence[str] | None, open_file: Callable[[Path], Runner]) -> Runner:
    run = open_file(source.run) if isinstance(source.run, Path) else source.run
    return only_outputs(run, outputs) if outputs else run


def source_trials(source: Source, original: Runner, longest: int = LONGEST_CHECK) -> list[Trial]:
    """Call it after the export, which is what finds the source's assumptions."""
    if feeds := source.frontend.feeder.trial_feeds():
        return [make_trial(name, feed, original) for name, feed in feeds.items()]
    encoder, paddings = source.frontend.encoder, source.frontend.paddings
    limit, pad_id = USUAL_MAX_LENGTH, None
    if isinstance(encoder, TextEncoder):
        limit, pad_id = encoder.settings.model_max_length or encoder.settings.max_length, encoder.settings.pad_id
    breaking = []
    for assumption in source.assumptions():
        case = Case.of(source.inputs, assumption.broken_at)
        feed = make_feed(source.inputs, case, pad_id)
        breaking.append(make_trial(case.describe(source.inputs), feed, original, paddings, assumption.description))
    # Where the original refuses the other side too, the assumption is only the model's own limit.
    taken = [trial for trial in breaking if trial.expected is not None]
    return taken + shape_trials(source.inputs, original, min(limit, longest), pad_id, paddings)


def shape_trials(
    inputs: Sequence[InputSpec],
    original: Runner,
    max_length: int = USUAL_MAX_LENGTH,
    pad_id: int | None = None,
    paddings: Paddings | None = None,
) -> list[Trial]:
    cases = unseen_cases(inputs, max_length)
    trials = [make_trial(case.describe(inputs), make_feed(inputs, case, pad_id), original, paddings) for case in cases]
    trials = [with_an_answer(trial, original) for trial in trials]
    sound = next((trial for trial in trials[1:] + trials[:1] if trial.expected), None)
    if sound is not None and sound.expected is not None:
        again = original(sound.feed)
        if any(output_db(array, again[name], sound.feed) < CLOSE_DB for name, array in sound.expected.items()):
            return [Trial(trial.name, trial.feed, None, "the original's answers are random") for trial in trials]
    return trials
