"""Decide, by measuring, how one precision is best applied to one model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.measure.fidelity import Judge
from onnxpress.progress import Progress
from onnxpress.quantization.plan import Plan, plain_plan
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import find_weights
from onnxpress.samples.sample import Sample
from onnxpress.tasks.task import Tensors
from onnxpress.tuning.calibration import Calibrated, Observed, calibrate, observe, with_fixed_scales
from onnxpress.tuning.search import Raised, Trials, search, with_raised
from onnxpress.tuning.workbench import Workbench

# Fixed scales are tried on the products that lose at most this much, and kept if the whole model loses little.
_FIXED_LAYER_LOSSES_DB = (8.0, 6.0, 4.5, 3.0)
_FIXED_MODEL_LOSS_DB = 2.0
# A plan is accepted only if it would meet the budget with this much more error, since the judge's samples are others.
_MARGIN = 1.2
_RANKING_SAMPLES = 12
_MOST_IN_FLOAT = 0.5  # of the quantized values; beyond that the file would not be what its name says


@dataclass(frozen=True)
class Recipe:
    """The decisions that tuning took. With the same samples they lead to the same file."""

    calibrated: bool = False
    fixed_scales: tuple[str, ...] = ()
    raised: Raised = field(default_factory=dict)


@dataclass(frozen=True)
class Tuned:
    graph: ir.Model
    plan: Plan
    recipe: Recipe
    layer_db: dict[str, float]
    suspects: tuple[str, ...]  # the quantized weights, the most sensitive first as far as that is known
    met: bool = True  # on the tuning samples
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Limits:
    budget: float
    max_size: int | None
    search_seconds: float


class Tuner:
    """`steering` holds samples like the user's, and `unlike` some of other kinds. Neither judges the result."""

    def __init__(
        self,
        graph: ir.Model,
        bench: Workbench,
        calibration: Sequence[Sample],
        steering: Judge,
        unlike: Judge | None,
        progress: Progress,
    ) -> None:
        self._graph, self._bench, self._calibration = graph, bench, calibration
        self._steering, self._unlike, self._progress = steering, unlike, progress

    def feeds(self, stage: str) -> Iterator[Tensors]:
        """One sample at a time, so that no padding is counted."""
        samples = self._calibration or self._steering.samples
        for index, batch in enumerate(self._steering.frontend.batches(samples, size=1)):
            self._progress(stage, index / len(samples))
            yield batch.feed

    def replay(self, settings: Settings, recipe: Recipe) -> Tuned:
        base = self._calibrate(settings) if recipe.calibrated else self._plain(settings)
        if unknown := {*recipe.fixed_scales} - {*base.fixed_scales} | {*recipe.raised} - {*base.plan}:
            raise OnnxpressError(f"The plan names {min(unknown)}, which this model lacks. Build without --plan.")
        return self._tuned(base, recipe)

    def tune(self, settings: Settings, limits: Limits) -> Tuned:
        base, recipe, notes = self._plain(settings), Recipe(), []
        if not any(choice.scheme for choice in base.plan.values()):
            return self._tuned(base, recipe)
        if self._calibration and self._observed:
            calibrated = self._calibrate(settings)
            self._progress("Measuring what calibration gained", None)
            (before,), after = self._db(base, settings, (), [self._steering]), self._db(calibrated, settings, ())
            if after[0] > before:
                fixed = self._choose_fixed_scales(calibrated, settings, limits, after)
                base, recipe = calibrated, Recipe(True, fixed)
                notes.append(f"Calibration gained {after[0] - before:.1f} dB on the tuning samples.")
                notes += [f"{len(fixed)} of {len(base.fixed_scales)} products have a fixed activation scale."] * bool(
                    fixed
                )
            else:
                notes.append("Calibration gained nothing on the tuning samples, so it is not used.")
        tuned = dataclasses.replace(self._tuned(base, recipe), notes=tuple(notes))
        return (
            tuned
            if self._meets(tuned.graph, settings, limits, tuned.plan)
            else self._search(base, tuned, settings, limits)
        )

    @functools.cached_property
    def _observed(self) -> Observed:
        return observe(self._graph, self._bench, self.feeds("Watching activations"))

    def _plain(self, settings: Settings) -> Calibrated:
        fill_dtypes(self._graph)
        return Calibrated(self._graph, plain_plan(find_weights(self._graph), settings), {}, {})

    def _calibrate(self, settings: Settings) -> Calibrated:
        return calibrate(self._graph, self._observed, settings, self._progress)

    def _tuned(self, base: Calibrated, recipe: Recipe) -> Tuned:
        plan = with_raised(with_fixed_scales(base, recipe.fixed_scales), recipe.raised)
        layer_db = {name: db for name, db in base.layer_db.items() if name not in recipe.raised}
        suspects = sorted((name for name in plan if plan[name].scheme), key=lambda name: layer_db.get(name, 0))
        return Tuned(base.graph, plan, recipe, layer_db, tuple(suspects))

    def _db(
        self, base: Calibrated, settings: Settings, fixed: Sequence[str], judges: Sequence[Judge] = ()
    ) -> list[float]:
        session = self._bench.open(base.graph, settings, with_fixed_scales(base, fixed))
        judges = judges or [judge for judge in (self._steering, self._unlike) if judge]
        return [judge.db(judge.answers(session)) for judge in judges]

    def _choose_fixed_scales(
        self, base: Calibrated, settings: Settings, limits: Limits, per_token: list[float]
    ) -> tuple[str, ...]:
        options = [
            tuple(n for n, scale in base.fixed_scales.items() if scale.loss_db <= most)
            for most in _FIXED_LAYER_LOSSES_DB
        ]
        # With nothing unlike the samples to try them on, there is no telling whether they are safe.
        for names in filter(None, dict.fromkeys(options)) if self._unlike else ():
            self._progress("Trying fixed activation scales", None)
            losses = [old - new for old, new in zip(per_token, self._db(base, settings, names), strict=True)]
            if max(losses) <= _FIXED_MODEL_LOSS_DB and self._meets(
                base.graph, settings, limits, with_fixed_scales(base, names)
            ):
                return names
        return ()

    def _meets(self, graph: ir.Model, settings: Settings, limits: Limits, plan: Plan) -> bool:
        judge = self._steering
        answers = judge.answers(self._bench.open(graph, settings, plan))
        if not judge.fidelity(answers, limits.budget).met:
            return False
        # Calibration flatters the samples that it saw, by as much as they now beat the ones that it did not see.
        saw = [sample in self._calibration for sample in judge.samples]
        seen_db, unseen_db = (judge.db(answers, [flag == side for flag in saw]) for side in (True, False))
        flattery = max(10 ** ((seen_db - unseen_db) / 20), 1) if any(saw) and not all(saw) else 1
        stretches = [_MARGIN * (flattery if flag else 1) for flag in saw]
        # An error that happened to fall harmlessly here may fall the other way on the next sample.
        for sign in (1, -1):
            worse = [
                dataclasses.replace(answer, values=right.values + (answer.values - right.values) * sign * stretch)
                for right, answer, stretch in zip(judge.expected, answers, stretches, strict=True)
            ]
            if not judge.fidelity(worse, limits.budget).met:
                return False
        return True

    def _search(self, base: Calibrated, start: Tuned, settings: Settings, limits: Limits) -> Tuned:
        judge, graph = self._steering, start.graph
        stride = -(-len(judge.samples) // _RANKING_SAMPLES)
        few = Judge(judge.frontend, judge.samples[::stride], judge.expected[::stride])
        sizes = {weight.name: weight.tensor.size for weight in find_weights(graph) if weight.name in start.suspects}

        def error(plan: Plan) -> float:
            return -few.db(few.answers(self._bench.open(graph, settings, plan)))

        def is_allowed(plan: Plan) -> bool:
            in_float = sum(size for name, size in sizes.items() if plan[name].scheme is None)
            fits = limits.max_size is None or self._bench.size(graph, settings, plan) <= limits.max_size
            return fits and in_float <= _MOST_IN_FLOAT * sum(sizes.values())

        trials = Trials(error, functools.partial(self._meets, graph, settings, limits), is_allowed)
        found = search(start.plan, start.suspects, trials, limits.search_seconds, self._progress)
        tuned = self._tuned(base, dataclasses.replace(start.recipe, raised=found.raised))
        notes = [*start.notes, *found.notes]
        if found.raised:
            aim = "to meet the budget" if found.met else "which is as many as the precision and --max-size allow"
            notes.append(f"{len(found.raised)} of {len(sizes)} layers were raised to a higher precision, {aim}.")
        return dataclasses.replace(tuned, suspects=found.ranking, met=found.met, notes=tuple(notes))
