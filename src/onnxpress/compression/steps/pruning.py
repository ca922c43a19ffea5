"""The step that prunes, if that was asked for."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxpress.compression.steps.step import Shortcut, Step
from onnxpress.compression.tuner import Candidate
from onnxpress.errors import OnnxpressError
from onnxpress.results import KeptBlock, PrunedSize, Pruning

if TYPE_CHECKING:  # these import PyTorch, which takes seconds
    from onnxpress.compression.pruning.pruner import Pruner


@dataclasses.dataclass
class _Tried:
    sizes: tuple[PrunedSize, ...] = ()
    why_whole: str = ""


@dataclasses.dataclass(frozen=True)
class Prune(Step):
    """Remove heads and neurons, and refit what is left. The choice is each block's units and value size."""

    key = "pruned"
    _tried: _Tried = dataclasses.field(default_factory=_Tried)

    def apply(self, candidate: Candidate, choice: Sequence[Sequence[int]]) -> Candidate:
        from onnxpress.compression.pruning.ranking import Size

        pruner = self._pruner()
        known = [] if isinstance(pruner, str) else [{o.size: o for o in options} for options in pruner.options]
        sizes = [Size(*size) for size in choice]
        if (
            isinstance(pruner, str)
            or len(sizes) != len(known)
            or any(s not in own for s, own in zip(sizes, known, strict=True))
        ):
            raise OnnxpressError("The plan prunes blocks that this model lacks. Build without --plan.")
        share = pruner.share([own[size] for size, own in zip(sizes, known, strict=True)])
        return self._with(candidate, pruner, pruner.pruned(sizes, "Refitting"), choice, share)

    def choose(self, candidate: Candidate) -> Candidate:
        """The whole model, once no pruned one is left to try."""
        if self.tuner.pruning is None:
            return candidate
        whole = dataclasses.replace(candidate, pruning=Pruning(1.0, 0, (), self._tried.sizes))
        return whole.noting(f"The model was not pruned, since {self._tried.why_whole}.")

    def shortcuts(self, candidate: Candidate) -> Iterator[Shortcut]:
        tuner, goal, deadline = self.tuner, self.goal, time.monotonic() + self.goal.prune_seconds
        if tuner.pruning is None:
            return
        if isinstance(pruner := self._pruner(), str):
            self._tried.why_whole = pruner
            return
        from onnxpress.compression.pruning.search import Search

        search = Search(pruner, tuner, tuner.pruning.selections, goal, deadline)
        self._tried.why_whole = "no size that is worth the trade meets the budget; see --min-agreement"
        for trial in search.candidates():
            assert trial.graph is not None
            self._tried.sizes = tuple(item.measured for item in search.trials)
            choice = [list(dataclasses.astuple(option.size)) for option in trial.chosen]
            pruned = self._with(candidate, pruner, trial.graph, choice, trial.measured.work)
            # The later steps measure on few samples, which cannot judge the budget again. They get what is left of it.
            unquantized = tuner.validation.db(
                tuner.validation.answers(tuner.bench.open(tuner.rewritten.packed(trial.graph)))
            )
            late = ["Time ran out, so a smaller model may meet the budget too; see --prune-seconds."]
            yield Shortcut(
                pruned.noting(*late * search.ran_out_of_time),
                dataclasses.replace(goal, least_db=unquantized - trial.spare_db),
            )
            self._tried.why_whole = "the pruned sizes missed the budget on the test samples"
        self._tried.sizes = tuple(item.measured for item in search.trials)
        if search.ran_out_of_time:
            self._tried.why_whole = "time ran out before a size met the budget; see --prune-seconds"

    def _pruner(self) -> Pruner | str:
        """Or the reason why there can be none. One serves every precision."""
        from onnxpress.compression.pruning.pruner import Pruner, why_not_prunable

        tuner, graph, rows = self.tuner, self.tuner.rewritten.canonical, self.tuner.pruning
        if rows is None:
            return "--prune was not given"
        if tuner.pruner is None:
            narrows = not self.goal.settings.target.on_gpu  # not every GPU kernel takes values narrower than keys
            processor = rows.selections[0].processor
            tuner.pruner = why_not_prunable(graph) or Pruner(
                graph, tuner.bench, processor, rows.fitting, narrows, tuner.progress
            )
        return tuner.pruner

    def _with(
        self, candidate: Candidate, pruner: Pruner, graph: ir.Model, choice: Sequence[Sequence[int]], share: float
    ) -> Candidate:
        kept = tuple(
            KeptBlock(
                block.name,
                "heads" if block.attention else "neurons",
                units,
                block.units,
                value_size,
                whole[0].size.value_size,
            )
            for block, whole, (units, value_size) in zip(pruner.blocks, pruner.options, choice, strict=True)
        )
        pruned = candidate.after(self.key, choice, dataclasses.replace(candidate.model, graph=graph))
        note = f"It was pruned to {share:.0%} of its work, and refitted on {pruner.rows:,} samples."
        report = Pruning(share, pruner.rows, kept, self._tried.sizes)
        return dataclasses.replace(pruned, pruning=report, unpacked=graph).noting(note)
