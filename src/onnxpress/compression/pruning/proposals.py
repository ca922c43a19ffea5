"""The outer loop of a build with --prune: each pruned size is tuned once, and the unpruned model comes last."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.compression.candidates import Proposal, candidates, replay
from onnxpress.compression.pruning.pruner import Pruner, why_not_prunable
from onnxpress.compression.pruning.ranking import Option, Size
from onnxpress.compression.pruning.search import SizeSearch
from onnxpress.compression.rewriting import Rewritten, fp32_checker
from onnxpress.compression.tuner import Candidate, Recipe, Tuner
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import Trial
from onnxpress.evaluation.fidelity import Reference
from onnxpress.results import Check, KeptBlock, PrunedSize, Pruning
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.verification import first_failed

_KEY = "pruned"  # the key under which a plan saves each block's units and value size
_PACKING = "the pruned graph, packed in fp32"


@dataclass
class PruningLoop:
    """Proposes pruned candidates. It ranks the heads and neurons once, on first use, for all the precisions."""

    rewritten: Rewritten
    fitting: Sequence[Sample]
    selections: Sequence[Reference]  # a size must meet the budget on each: the rows as given, and perturbed
    trials: Sequence[Trial]
    seconds: float
    _pruner: Pruner | None = None

    def proposals(self, tuner: Tuner) -> Iterator[Proposal]:
        tried = list[PrunedSize]()
        if not (why_whole := why_not_prunable(self.rewritten.canonical)):
            search = SizeSearch(self._studied(tuner), self.rewritten, tuner, self.selections, self.seconds)
            why_whole = "no size that is worth the trade meets the budget; see --min-agreement"
            for trial in search.candidates():
                assert trial.graph is not None
                packed, validation = self.rewritten.packed(trial.graph), tuner.validation
                # Tuning has too few samples to judge the budget, so it may spend only the margin that pruning left.
                least_db = validation.db(validation.answers(tuner.bench.open(packed))) - trial.spare_db
                own = dataclasses.replace(tuner, graph=packed, least_db=least_db)
                candidate = next(candidates(own))
                if search.ran_out_of_time:
                    late = "Time ran out, so a smaller model may meet the budget too; see --prune-seconds."
                    candidate = candidate.noting(late)
                yield self._proposal(own, candidate, trial.graph, trial.chosen, search.sizes)
                why_whole = "the pruned sizes missed the budget on the test samples"
            tried += search.sizes
            if search.ran_out_of_time:
                why_whole = "time ran out before a size met the budget; see --prune-seconds"
        for candidate in candidates(tuner):
            whole = candidate.noting(f"The model was not pruned, since {why_whole}.")
            yield Proposal(whole, Pruning(1.0, 0, (), tuple(tried)))

    def replayed(self, tuner: Tuner, recipe: Recipe) -> Proposal:
        sizes, rest = [Size(*size) for size in recipe.get(_KEY, ())], {**recipe, _KEY: None}
        if not sizes:
            return Proposal(replay(tuner, rest))
        blocks = [] if why_not_prunable(self.rewritten.canonical) else self._studied(tuner).options
        chosen = [option for size, own in zip(sizes, blocks, strict=False) for option in own if option.size == size]
        if not len(sizes) == len(blocks) == len(chosen):
            raise OnnxpressError("The plan prunes blocks that this model lacks. Build without --plan.")
        graph = self._studied(tuner).pruned(sizes, "Refitting")
        own = dataclasses.replace(tuner, graph=self.rewritten.packed(graph))
        return self._proposal(own, replay(own, rest), graph, chosen, ())

    def _studied(self, tuner: Tuner) -> Pruner:
        if self._pruner is None:
            narrows = not tuner.goal.settings.target.on_gpu  # not every GPU kernel takes values narrower than keys
            graph, processor = self.rewritten.canonical, tuner.validation.processor
            self._pruner = Pruner(graph, tuner.bench, processor, self.fitting, narrows, tuner.progress)
        return self._pruner

    def _proposal(
        self, tuner: Tuner, tuned: Candidate, unpacked: ir.Model, chosen: Sequence[Option], tried: Sequence[PrunedSize]
    ) -> Proposal:
        pruner, sizes = self._studied(tuner), [option.size for option in chosen]
        kept = tuple(
            KeptBlock(
                block.name,
                "heads" if block.attention else "neurons",
                size.units,
                block.units,
                size.value_size,
                options[0].size.value_size,
            )
            for block, options, size in zip(pruner.blocks, pruner.options, sizes, strict=True)
        )
        share, recipe = pruner.share(chosen), {_KEY: [[size.units, size.value_size] for size in sizes], **tuned.recipe}
        note = f"It was pruned to {share:.0%} of its work, and refitted on {pruner.rows:,} samples."
        candidate = dataclasses.replace(tuned, recipe=recipe, notes=(note, *tuned.notes))
        return Proposal(candidate, Pruning(share, pruner.rows, kept, tuple(tried)), (self._packing(tuner, unpacked),))

    def _packing(self, tuner: Tuner, unpacked: ir.Model) -> Check:
        """Check the packed pruned graph against `unpacked`, since the packing rewrites ran again after pruning."""
        run = tuner.bench.open(unpacked)
        trials = [dataclasses.replace(trial, expected=run(trial.feed)) for trial in self.trials if trial.expected]
        checks = fp32_checker(tuner.bench, trials)(tuner.graph)
        if failed := first_failed(checks):
            return Check(_PACKING, False, failed.db, f"at {failed.name}, {failed.note}")
        return Check(_PACKING, True if checks else None, min((c.db for c in checks if c.db is not None), default=None))
