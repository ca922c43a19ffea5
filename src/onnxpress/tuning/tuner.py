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
from onnxpress.quantization.schemes.int8_static import STATIC
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import find_weights
from onnxpress.samples.sample import Sample
from onnxpress.tasks.task import Tensors
from onnxpress.tuning.calibration import Calibrated, Observed, calibrate, observe, with_fixed_scales
from onnxpress.tuning.convolutions import calibrate_convolutions, is_mostly_convolutions
from onnxpress.tuning.darkness import layers_for_the_dark
from onnxpress.tuning.margin import meets_with_margin
from onnxpress.tuning.mixing import MIXER
from onnxpress.tuning.search import Raised, Search, with_raised
from onnxpress.tuning.workbench import Workbench

# Fixed scales are tried on the products that lose at most this much, and kept if the whole model loses little.
_FIXED_LAYER_LOSSES_DB = (6.0, 4.5, 3.0)
_FIXED_MODEL_LOSS_DB = 2.0
_FEWEST_UNSEEN = 16
_RANKING_SAMPLES = 12
_MOST_IN_FLOAT = 0.5  # of the quantized values; beyond that the file would not be what its name says
_CLOSER_DB, _MAX_SEARCHES = 3.0, 3
_IN_FLOAT = "The convolutions are not calibrated and compute in float, so they are smaller but no faster."


@dataclass(frozen=True)
class Recipe:
    """The decisions that tuning took. With the same samples they lead to the same file."""

    calibrated: bool = False
    fixed_scales: tuple[str, ...] = ()
    raised: Raised = field(default_factory=dict)
    static: bool = False  # convolutions compute in integers
    mixed: bool = False  # channels are mixed before the products that gain by it


@dataclass(frozen=True)
class Tuned:
    graph: ir.Model
    plan: Plan
    recipe: Recipe
    layer_db: dict[str, float]
    notes: tuple[str, ...] = ()
    ranking: tuple[str, ...] = ()  # the most sensitive weights first, if they were ranked


@dataclass(frozen=True)
class Goal:
    settings: Settings
    budget: float
    max_size: int | None
    search_seconds: float


@dataclass(frozen=True)
class _Score:
    dbs: list[float]  # on the steering samples, then on the unlike ones
    meets_budget: bool


@dataclass(frozen=True)
class Tuner:
    """None of these samples judges the result."""

    graph: ir.Model
    bench: Workbench
    calibration: Sequence[Sample]
    steering: Judge  # samples like the user's
    unlike: Judge | None  # samples of other kinds, which calibration does not see
    progress: Progress

    def feeds(self, stage: str) -> Iterator[Tensors]:
        """One sample at a time, so that no padding is counted."""
        samples = self.calibration or self.steering.samples
        for index, batch in enumerate(self.steering.frontend.batches(samples, size=1)):
            self.progress(stage, index / len(samples))
            yield batch.feed

    def replay(self, settings: Settings, recipe: Recipe) -> Tuned:
        base = self._calibrated(settings, recipe.mixed) if recipe.calibrated else self._plain(settings)
        if recipe.static:
            base = self._static(base, settings)[0] or base
        if unknown := {*recipe.fixed_scales} - {*base.fixed_scales} | {*recipe.raised} - {*base.plan}:
            raise OnnxpressError(f"The plan names {min(unknown)}, which this model lacks. Build without --plan.")
        return _tuned(base, recipe, [])

    def proposals(self, goal: Goal) -> Iterator[Tuned]:
        """The fastest plan that should meet the budget; then, for as long as more are asked for, closer ones."""
        base = self._plain(goal.settings)
        feed = next(self.steering.frontend.batches(self.steering.samples[:1])).feed
        convolutional = is_mostly_convolutions(self.graph, goal.settings, self.bench, feed)
        if not convolutional and not any(choice.scheme for choice in base.plan.values()):
            yield _tuned(base, Recipe(), [])
            return
        self.progress("Measuring the plain plan", None)
        score, notes = self._score(base, base.plan, goal), []
        if self.calibration and self._observed:
            calibrated = self._calibrated(goal.settings)
            self.progress("Measuring the calibrated plan", None)
            its_score = self._score(calibrated, calibrated.plan, goal)
            subject = "Calibration of the products" if convolutional else "Calibration"
            if (gain := its_score.dbs[0] - score.dbs[0]) > 0:
                base, score = calibrated, its_score
                notes += [f"{subject} gained {gain:.1f} dB on the tuning samples.", *base.notes]
            else:
                notes.append(f"{subject} gained nothing on the tuning samples, so it is not used.")
        recipe = Recipe(calibrated=bool(base.layer_db))
        if convolutional:
            static, note = self._static(base, goal.settings)
            notes += [note, *(static.notes if static else ())]
            if static is not None:
                base, raised, for_the_dark = self._for_the_dark(static, goal)
                recipe, notes = dataclasses.replace(recipe, static=True, raised=raised), [*notes, *for_the_dark]
                score = self._score(base, base.plan, goal)
        if score.meets_budget:
            if fixed := self._fixed_scales(base, score, goal):
                products = sum(base.plan[name].scheme != STATIC for name in base.layer_db)
                note = f"{len(fixed)} of {products} products have a fixed activation scale."
                yield _tuned(base, dataclasses.replace(recipe, fixed_scales=fixed), [*notes, note])
            yield _tuned(base, recipe, notes)
        if not convolutional and (mixed := self._mixed(score, goal)):
            notes.append(f"Mixing channels gained {mixed[1].dbs[0] - score.dbs[0]:.1f} dB more, for a little speed.")
            (base, score), recipe = mixed, Recipe(calibrated=True, mixed=True)
            if score.meets_budget:
                yield _tuned(base, recipe, notes)
        yield from self._searched(base, recipe, goal, score.dbs[0] + _CLOSER_DB * score.meets_budget, notes)

    @functools.cached_property
    def _observed(self) -> Observed:
        return observe(self.graph, self.bench, self.feeds("Watching activations"))

    def _plain(self, settings: Settings) -> Calibrated:
        fill_dtypes(self.graph)
        return Calibrated(self.graph, plain_plan(find_weights(self.graph), settings), {}, {})

    def _calibrated(self, settings: Settings, may_mix: bool = False) -> Calibrated:
        return calibrate(self.graph, self._observed, settings, self.progress, may_mix)

    def _mixed(self, unmixed: _Score, goal: Goal) -> tuple[Calibrated, _Score] | None:
        """The plan with mixed channels, if that is closer."""
        if goal.settings.precision.scheme != "int8" or not self.calibration or not self._observed:
            return None
        base = self._calibrated(goal.settings, may_mix=True)
        if MIXER not in base.plan:
            return None
        self.progress("Measuring the plan with mixed channels", None)
        score = self._score(base, base.plan, goal, with_unlike=False)
        return (base, score) if score.dbs[0] > unmixed.dbs[0] else None

    def _static(self, base: Calibrated, settings: Settings) -> tuple[Calibrated | None, str]:
        """`base` with integer convolutions if it can have them, and a note on that."""
        if not self.calibration:
            return None, f"{_IN_FLOAT} Give eight or more real inputs with --data, and leave calibration on."
        static = calibrate_convolutions(base, settings, self.bench, self.feeds, self.progress)
        if static is None:
            return None, f"{_IN_FLOAT} The samples lead to empty or infinite values in the model. Check --data."
        count = sum(choice.scheme == STATIC for choice in static.plan.values())
        return static, f"{count} convolutions were calibrated for integers, on {len(self.calibration)} samples."

    def _for_the_dark(self, base: Calibrated, goal: Goal) -> tuple[Calibrated, Raised, list[str]]:
        """`base` with its first convolutions in float if dark photographs need that, those layers, and a note."""
        self.progress("Measuring the integer convolutions", None)
        open_plan = functools.partial(self.bench.open, base.graph, goal.settings)
        names, gain = layers_for_the_dark(base, self.steering, open_plan, functools.partial(self._fits, base, goal))
        raised: Raised = dict.fromkeys(names)
        layer_db = {name: db for name, db in base.layer_db.items() if name not in raised}
        note = f"The first {len(names)} of them stay in float, which gains {gain:.1f} dB on dark photographs."
        plan = with_raised(base.plan, raised)
        return dataclasses.replace(base, plan=plan, layer_db=layer_db), raised, [note] if names else []

    def _fits(self, base: Calibrated, goal: Goal, plan: Plan) -> bool:
        return goal.max_size is None or self.bench.size(base.graph, goal.settings, plan) <= goal.max_size

    def _score(self, base: Calibrated, plan: Plan, goal: Goal, with_unlike: bool = True) -> _Score:
        session = self.bench.open(base.graph, goal.settings, plan)
        answers = self.steering.answers(session)
        dbs = [self.steering.db(answers)]
        if with_unlike and self.unlike and base.fixed_scales:
            dbs.append(self.unlike.db(self.unlike.answers(session)))
        calibrated_on = set(self.calibration if base.layer_db else ())
        seen = [sample in calibrated_on for sample in self.steering.samples]
        return _Score(dbs, meets_with_margin(self.steering, answers, seen, goal.budget))

    def _fixed_scales(self, base: Calibrated, per_token: _Score, goal: Goal) -> tuple[str, ...]:
        losses = {name: scale.loss_db for name, scale in base.fixed_scales.items()}
        options = [tuple(name for name in losses if losses[name] <= most) for most in _FIXED_LAYER_LOSSES_DB]
        # Without enough samples that calibration did not see, there is no telling whether they are safe.
        unseen = {*self.steering.samples, *self.unlike.samples} - {*self.calibration} if self.unlike else ()
        for names in filter(None, dict.fromkeys(options)) if len(unseen) >= _FEWEST_UNSEEN else ():
            self.progress("Trying fixed activation scales", None)
            score = self._score(base, with_fixed_scales(base, names), goal)
            loss = max(old - new for old, new in zip(per_token.dbs, score.dbs, strict=True))
            if score.meets_budget and loss <= _FIXED_MODEL_LOSS_DB:
                return names
        return ()

    def _searched(
        self, base: Calibrated, start: Recipe, goal: Goal, least_db: float, notes: list[str]
    ) -> Iterator[Tuned]:
        stride = -(-len(self.steering.samples) // _RANKING_SAMPLES)
        few = Judge(self.steering.frontend, self.steering.samples[::stride], self.steering.expected[::stride])
        places = {node: place for place, node in enumerate(base.graph.graph.all_nodes())}
        weights = [weight for weight in find_weights(base.graph) if base.plan[weight.name].scheme]
        weights.sort(key=lambda weight: min(places[site.node] for site in weight.sites))
        sizes = {weight.name: weight.tensor.size for weight in weights}

        def quick_db(plan: Plan) -> float:
            return few.db(few.answers(self.bench.open(base.graph, goal.settings, plan)))

        def is_good(plan: Plan) -> bool:
            score = self._score(base, plan, goal, with_unlike=False)
            return score.meets_budget and score.dbs[0] >= least_db

        def is_allowed(plan: Plan) -> bool:
            in_float = sum(size for name, size in sizes.items() if plan[name].scheme is None)
            return self._fits(base, goal, plan) and in_float <= _MOST_IN_FLOAT * sum(sizes.values())

        search = Search(base, sizes, quick_db, goal.search_seconds, self.progress)
        for _ in range(_MAX_SEARCHES):
            found = search.fewest(is_good, is_allowed)
            why = "to meet the budget" if found.good_enough else "as many as the precision and --max-size allow"
            raised = f"{len(found.raised)} of {len(sizes)} layers were raised to a higher precision, {why}."
            recipe = dataclasses.replace(start, raised=start.raised | found.raised)
            tuned = _tuned(base, recipe, [*notes, *dict.fromkeys(search.notes), raised], search.ranking)
            yield tuned
            if not found.good_enough:
                return
            least_db = self._score(base, tuned.plan, goal, with_unlike=False).dbs[0] + _CLOSER_DB


def _tuned(base: Calibrated, recipe: Recipe, notes: Sequence[str], ranking: tuple[str, ...] = ()) -> Tuned:
    plan = with_raised(with_fixed_scales(base, recipe.fixed_scales), recipe.raised)
    layer_db = {name: db for name, db in base.layer_db.items() if name not in recipe.raised}
    return Tuned(base.graph, plan, recipe, layer_db, tuple(notes), ranking)
