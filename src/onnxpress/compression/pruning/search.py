"""Search for the smallest pruned model that meets the budget on rows that its fitting never saw."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.compression.pruning.margin import spare_db
from onnxpress.compression.pruning.pruner import Pruner
from onnxpress.compression.pruning.ranking import Option
from onnxpress.compression.rewriting import Rewritten
from onnxpress.compression.tuner import Tuner
from onnxpress.evaluation.fidelity import Reference
from onnxpress.evaluation.timing import take_turns, timed
from onnxpress.quantization.plan import plain_plan
from onnxpress.quantization.sites import find_weights
from onnxpress.results import PrunedSize

QUANTIZING_DB = 0.25  # pruning must leave at least this much of the budget's margin for quantization
_FIRST_SHARE, _LARGEST_SHARE, _SMALLEST_SHARE = 0.5, 0.85, 0.04  # of the work; a larger model gains too little
_CLOSE_ENOUGH = 1.05  # as a ratio of work
_MOST_TRIALS, _SAFER_DB = 6, 1.5
_TIMED_SAMPLES, _TIMED_TOKENS, _TIMING_ROUNDS = 32, 1000, 3
_PRICES = (2 / 3, 2.0)  # bounds on attention's relative cost; a measurement outside them is probably noise


@dataclass(frozen=True)
class SizeTrial:
    chosen: tuple[Option, ...]
    graph: ir.Model | None  # kept only if it meets the budget
    spare_db: float
    measured: PrunedSize


class SizeSearch:
    def __init__(
        self, pruner: Pruner, rewritten: Rewritten, tuner: Tuner, selections: Sequence[Reference], seconds: float
    ) -> None:
        self._pruner, self._packed, self._tuner = pruner, rewritten.packed, tuner
        self._selection, *self._perturbed = selections
        self._deadline = time.monotonic() + seconds
        self._whole = self._timer(pruner.graph)
        self._frontier = pruner.frontier(self._attention_price())
        self.trials: list[SizeTrial] = []
        self.ran_out_of_time = False

    @property
    def sizes(self) -> list[PrunedSize]:
        return [trial.measured for trial in self.trials]

    def candidates(self) -> Iterator[SizeTrial]:
        """Yield the smallest size that meets the budget and then, if the caller goes on, one with a wider margin."""
        wanted = QUANTIZING_DB
        for most_trials in (_MOST_TRIALS, 2):
            self._search(wanted, most_trials)
            if not (passing := [trial for trial in self.trials if trial.spare_db >= wanted]):
                return
            # Timings are noisy, so a larger model counts as faster only if it clearly is.
            fastest = max(trial.measured.speedup for trial in passing)
            best = min((t for t in passing if t.measured.speedup * 1.15 >= fastest), key=lambda t: t.measured.work)
            yield best
            wanted = best.spare_db + _SAFER_DB

    def _search(self, wanted_db: float, most_trials: int) -> None:
        for _ in range(most_trials):
            if (chosen := self._next(wanted_db)) is None:
                return
            if self.trials and time.monotonic() > self._deadline:
                self.ran_out_of_time = True
                return
            self.trials.append(self._try(chosen))

    def _next(self, wanted_db: float) -> tuple[Option, ...] | None:
        """Choose the next size to try: the one predicted to leave a margin of `wanted_db`, or None if none is left."""
        pruner = self._pruner
        if not self.trials:
            return pruner.nearest(self._frontier, _FIRST_SHARE)
        good = min((t.measured.work for t in self.trials if t.spare_db >= wanted_db), default=math.inf)
        bad = max(
            (t.measured.work for t in self.trials if t.spare_db < wanted_db and t.measured.work < good), default=0
        )
        least, most = max(bad * _CLOSE_ENOUGH, _SMALLEST_SHARE), min(good / _CLOSE_ENOUGH, _LARGEST_SHARE)
        between = [chosen for chosen in self._frontier if least <= pruner.share(chosen) <= most]
        # The measured error follows the predicted one, so the trials that came closest say where to look.
        nearest = sorted(self.trials, key=lambda trial: abs(trial.spare_db - wanted_db))[:2]
        aim = float(np.mean([_error_db(trial.chosen) + trial.spare_db - wanted_db for trial in nearest]))
        return min(between, key=lambda chosen: abs(_error_db(chosen) - aim), default=None)

    def _try(self, chosen: tuple[Option, ...]) -> SizeTrial:
        tuner, budget, share = self._tuner, self._tuner.goal.budget, self._pruner.share(chosen)
        graph = self._pruner.pruned([option.size for option in chosen], f"Refitting with {share:.0%} of the work")
        tuner.progress(f"Measuring {share:.0%} of the work", None)
        packed = self._packed(graph)
        run, other = tuner.bench.open(packed), tuner.out_of_domain
        answers = self._selection.answers(run)
        spares = [spare_db(rows, rows.answers(run), budget) for rows in self._perturbed]
        spare = min([spare_db(self._selection, answers, budget), *spares])
        measured = PrunedSize(
            share,
            1 / self._relative_time(graph),
            self._selection.fidelity(answers, budget).agreement,
            other.fidelity(other.answers(run), budget).agreement if other else None,
            spare >= QUANTIZING_DB,
        )
        return SizeTrial(chosen, graph if measured.meets_budget else None, spare, measured)

    def _attention_price(self) -> float:
        """Measure what a multiply-add costs in attention relative to feed-forward, by halving each kind in turn."""
        self._tuner.progress("Timing attention and feed-forward blocks", None)
        pruner, saved = self._pruner, []
        for is_attention in (True, False):
            halved = [
                _half(options) if bool(block.attention) == is_attention else options[0]
                for block, options in zip(pruner.blocks, pruner.options, strict=True)
            ]
            if (work := 1 - pruner.share(halved)) <= 0:
                return 1.0
            saved.append(max(1 - self._relative_time(pruner.unfitted([option.size for option in halved])), 1e-3) / work)
        return float(np.clip(round(4 * saved[0] / saved[1]) / 4, *_PRICES))

    def _relative_time(self, graph: ir.Model) -> float:
        own, whole = map(min, take_turns([self._timer(graph), self._whole], 0, _TIMING_ROUNDS))
        return own / whole

    def _timer(self, graph: ir.Model) -> Callable[[], float]:
        """Return a timer for `graph`, quantized without calibration, on a batch and on some single samples."""
        tuner, settings, processor = self._tuner, self._tuner.goal.settings, self._selection.processor
        packed = self._packed(graph)
        run = tuner.bench.open_to_time(packed, settings, plain_plan(find_weights(packed), settings))
        few = self._selection.samples[: int(min(_TIMED_SAMPLES, max(_TIMED_TOKENS / self._pruner.length, 2)))]
        feeds = [batch.feed for batch in (*processor.batches(few), *processor.batches(few[::2], size=1))]
        return functools.partial(timed, lambda: [run(feed) for feed in feeds], tuner.bench.clock)


def _error_db(chosen: Sequence[Option]) -> float:
    return 10 * math.log10(sum(option.error for option in chosen) + 1e-30)


def _half(options: Sequence[Option]) -> Option:
    return min(options, key=lambda option: abs(option.work - options[0].work / 2))
