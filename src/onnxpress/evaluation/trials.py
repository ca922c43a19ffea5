"""Build the trials: inputs at shapes that tracing never saw, on which a rewritten graph must match the original."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import CLOSE_DB, Trial, make_trial, only_outputs, output_db
from onnxpress.evaluation.dummy_inputs import LONGEST_BATCH, Case, make_feed, unseen_cases
from onnxpress.export.source import LARGEST_TRIED, Assumption, Export, Source
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.generation.decoder import Generator
from onnxpress.runtime.padding import Paddings
from onnxpress.runtime.processors.tokenization import USUAL_MAX_LENGTH
from onnxpress.runtime.shape_limits import ShapeLimit, is_known
from onnxpress.runtime.tensors import OpenFile, Runner, sqnr

_LONG, _FAR_POSITION = 256, 7000
_LONGEST_IF_SMALL, _SMALL_BYTES = 8192, 700_000_000  # ModernBERT-base takes about a minute for 8,192 tokens


def with_an_answer(trial: Trial, original: Runner) -> Trial:
    """Return `trial`, or a copy with a real first token if the original's answer depends on the amount of padding.

    A classifier reads the first position. If that is padding and sees no key, it holds an average over all the padding.
    """
    mask = trial.feed.get("attention_mask")
    if trial.expected is None or mask is None or mask.ndim != 2 or mask[:, 0].all():
        return trial
    if isinstance(original, Generator):  # it reads the last positions, which a further column would move
        return trial
    by_token = [name for name, array in trial.feed.items() if array.shape == mask.shape]
    longer = {name: np.pad(trial.feed[name], [(0, 0), (0, 1)]) for name in by_token}
    again = make_trial(trial.name, {**trial.feed, **longer}, original).expected or {}
    pooled = [name for name, array in again.items() if np.shape(array) == np.shape(trial.expected[name])]
    if sqnr((trial.expected[name] for name in pooled), (again[name] for name in pooled)) >= CLOSE_DB:
        return trial
    feed = {name: array.copy() for name, array in trial.feed.items()}
    for name in by_token:  # a copy of each row's first real token
        feed[name][:, 0] = feed[name][np.arange(len(mask)), mask.argmax(1)]
    return make_trial(f"{trial.name}, first token real", feed, original, trial.paddings)


LONGEST_STREAMED = 256  # tokens; a model too large to hold takes minutes for each thousand


@dataclass(frozen=True)
class Original:
    """The model that every file is compared with, and its exported graph."""

    source: Source
    export: Export
    outputs: Sequence[str] | None  # the names of the outputs to keep, or None for all

    def open(self, open_file: OpenFile) -> Runner:
        run = open_file(self.source.run) if isinstance(self.source.run, Path) else self.source.run
        run = self.source.completed(run)
        return only_outputs(run, self.outputs) if self.outputs else run


def longest_tried(source: Source) -> int:
    """Return the most tokens to check a model at. A decoder gets fewer, since its prefill takes quadratic memory."""
    return _LONGEST_IF_SMALL if source.size <= _SMALL_BYTES and not source.processor.generates else LONGEST_BATCH


def source_trials(source: Source, export: Export, original: Runner, longest: int = sys.maxsize) -> list[Trial]:
    if feeds := source.processor.trial_feeds():
        return [make_trial(name, feed, original) for name, feed in feeds.items()]
    usual_longest, pad_id = USUAL_MAX_LENGTH, None
    if (text := source.processor.text_settings) is not None:
        longest = min(longest, text.model_max_length or longest)
        usual_longest, pad_id = text.model_max_length or text.max_length, text.pad_id
    suspects: dict[Case, str] = {}
    for item in export.assumptions():
        if _is_tried(source, item, longest):
            suspects.setdefault(Case.of(source.inputs, item.broken_at), item.description)
    paddings = source.paddings
    tried = min(usual_longest, longest, longest_tried(source))
    trials = shape_trials(source.inputs, original, tried, pad_id, paddings, suspects)
    if text is not None and tried < text.max_length:
        trials.append(Trial(f"beyond {tried:,} tokens", {}, None, "the original would take too long"))
    if source.example:
        trials.append(make_trial("the example inputs", source.example, original, paddings))
    return trials


def untried_limits(original: Original, longest: int = sys.maxsize) -> tuple[ShapeLimit, ...]:
    """Return the trace's shape conditions that no trial breaks but an input could. `load` refuses such inputs."""
    source, limits = original.source, []
    if source.processor.trial_feeds():  # the processor decides every input shape, and supplies the trials
        return ()
    text = source.processor.text_settings
    for item in original.export.assumptions():
        is_reachable = text is None or Case.of(source.inputs, item.broken_at).length <= text.max_length
        if item.limit is not None and is_reachable and not _is_tried(source, item, longest):
            if not is_known(item.limit.condition):
                raise OnnxpressError(
                    f"This model cannot be checked at all sizes: {item.description}, and the other side is too large "
                    "to run. Remove that branch, or make it a plain comparison of a size with a number."
                )
            limits.append(item.limit)
    return tuple(limits)


def _is_tried(source: Source, assumption: Assumption, longest: int) -> bool:
    sizes = assumption.broken_at
    return max(sizes.values()) <= LARGEST_TRIED and Case.of(source.inputs, sizes).length <= longest


def shape_trials(
    inputs: Sequence[InputSpec],
    original: Runner,
    max_length: int = USUAL_MAX_LENGTH,
    pad_id: int | None = None,
    paddings: Paddings | None = None,
    suspects: Mapping[Case, str] = MappingProxyType({}),
) -> list[Trial]:
    """Run the original at each test shape, and at `suspects`, which maps shapes to the trace assumptions they break."""

    def trial_at(case: Case) -> Trial:
        feed = make_feed(inputs, case, pad_id)
        trial = make_trial(case.describe(inputs), feed, original, paddings, suspects.get(case, ""))
        return dataclasses.replace(with_an_answer(trial, original), is_long=case.length >= _LONG)

    cases = unseen_cases(inputs, max_length)
    usual, further = [*map(trial_at, cases)], (trial_at(case) for case in suspects if case not in cases)
    # If the original refuses such a shape too, the assumption is the model's own limit and not a tracing error.
    trials = [trial for trial in further if trial.expected is not None] + usual
    if "position_ids" in (feed := usual[min(1, len(usual) - 1)].feed):
        shifted = {**feed, "position_ids": feed["position_ids"] + _FAR_POSITION}
        far = make_trial(f"positions from {_FAR_POSITION:,}", shifted, original, paddings)
        if far.expected is not None:
            trials.append(dataclasses.replace(far, is_long=True))
    sound = next((trial for trial in usual[1:] + usual[:1] if trial.expected), None)
    if sound is not None and sound.expected is not None:
        again = original(sound.feed)
        if any(output_db(array, again[name], sound.feed) < CLOSE_DB for name, array in sound.expected.items()):
            return [Trial(trial.name, trial.feed, None, "the original's answers are random") for trial in trials]
    return trials
