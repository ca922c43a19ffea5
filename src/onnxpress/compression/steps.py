"""Tuning as a list of steps. Each can propose a choice by measuring, and can apply a choice that a plan has saved."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar

from onnxpress.compression.calibration import Calibrated, calibrate, with_static_scales
from onnxpress.compression.convolutions import calibrate_convolutions, is_mostly_convolutions
from onnxpress.compression.darkness import layers_for_the_dark
from onnxpress.compression.hadamard import MIXER
from onnxpress.compression.search import Raised, Search, with_raised
from onnxpress.compression.tuner import Candidate, Goal, Recipe, Tuner
from onnxpress.errors import OnnxpressError
from onnxpress.quantization.plan import Plan, plain_plan
from onnxpress.quantization.qdq import STATIC
from onnxpress.quantization.schemes import quantizes_activations
from onnxpress.quantization.sites import find_weights

# Static scales are tried on the layers that lose at most this much, and kept if the whole model loses little.
_STATIC_LAYER_LOSSES_DB = (6.0, 4.5, 3.0)
_STATIC_MODEL_LOSS_DB = 2.0
_FEWEST_UNSEEN = 16
_RANKING_SAMPLES = 12
_MOST_IN_FLOAT = 0.5  # of the quantized values; beyond that the file would not be what its name says
_CLOSER_DB, _MAX_SEARCHES = 3.0, 3
_IN_FLOAT = "The convolutions are not calibrated and compute in float, so they are smaller but no faster."

# Yields candidates that are ready to be written and tested, and returns the one for the next step to work on.
Proposals = Generator[Candidate, None, Candidate]


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    key: ClassVar[str]  # under which a saved plan has its choice
    default: ClassVar[object] = None  # the choice to replay if the plan has none
    tuner: Tuner
    goal: Goal

    @abc.abstractmethod
    def apply(self, candidate: Candidate, choice: Any) -> Candidate: ...

    def choose(self, candidate: Candidate) -> Candidate:
        """The candidate with this step's best choice. A step that offers several has its own `propose` instead."""
        return self.apply(candidate, self.default)

    def propose(self, candidate: Candidate) -> Proposals:
        yield from ()
        return self.choose(candidate)


class PackAndFuse(Step):
    """Remove padding and merge Q, K and V. A lossy step that changes the graph's structure belongs before this one."""

    key, default = "packed", True

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        graph = self.tuner.rewritten.packed(candidate.model.graph)
        plain = Calibrated(graph, plain_plan(find_weights(graph), self.goal.settings), {}, {})
        return dataclasses.replace(candidate, model=plain, uncalibrated=graph, score=None)


class Calibration(Step):
    """Smooth each linear layer's input, round its weights by GPTQ, and correct its bias."""

    key = "calibrated"

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        graph = candidate.uncalibrated
        return candidate.after(
            self.key, True, calibrate(graph, self.tuner.observed(graph), self.goal.settings, self.tuner.progress)
        )

    def choose(self, candidate: Candidate) -> Candidate:
        if not (_quantizes(candidate) and self.tuner.calibration and self.tuner.observed(candidate.uncalibrated)):
            return candidate
        plain, before = self.tuner.scored(candidate, self.goal, "Measuring the plain plan")
        calibrated, after = self.tuner.scored(self.apply(plain, True), self.goal, "Measuring the calibrated plan")
        if (gain := after.sqnr - before.sqnr) <= 0:
            return plain.noting("Calibration gained nothing on the validation samples, so it is not used.")
        return calibrated.noting(
            f"Calibration gained {gain:.1f} dB on the validation samples.", *calibrated.model.notes
        )


class IntegerConvolutions(Step):
    """In a network that is mostly convolutions, give the values between them static ranges."""

    key = "static"

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        tuner = self.tuner
        if not tuner.calibration:
            return candidate.noting(
                f"{_IN_FLOAT} Give eight or more real inputs with --data, and leave calibration on."
            )
        model = calibrate_convolutions(candidate.model, self.goal.settings, tuner.bench, tuner.feeds, tuner.progress)
        if model is None:
            return candidate.noting(
                f"{_IN_FLOAT} The samples lead to empty or infinite values in the model. Check --data."
            )
        count = sum(choice.scheme == STATIC for choice in model.plan.values())
        note = f"{count} convolutions were calibrated for integers, on {len(tuner.calibration)} samples."
        return candidate.after(self.key, True, model).noting(note, *model.notes)

    def choose(self, candidate: Candidate) -> Candidate:
        validation = self.tuner.validation
        feed = next(validation.processor.batches(validation.samples[:1])).feed
        suits = is_mostly_convolutions(candidate.uncalibrated, self.goal.settings, self.tuner.bench, feed)
        return self.apply(candidate, True) if suits else candidate


class FloatStem(Step):
    """Keep the first convolutions in float, if dark photographs lose their detail there."""

    key = "float_stem"

    def apply(self, candidate: Candidate, choice: Sequence[str]) -> Candidate:
        return candidate.after(self.key, choice, _with_fallback(candidate.model, dict.fromkeys(choice)))

    def choose(self, candidate: Candidate) -> Candidate:
        if IntegerConvolutions.key not in candidate.recipe:
            return candidate
        tuner, model = self.tuner, candidate.model
        tuner.progress("Measuring the integer convolutions", None)
        names, gain = layers_for_the_dark(
            model,
            tuner.validation,
            lambda plan: tuner.open(model, plan, self.goal),
            lambda plan: tuner.fits(model, plan, self.goal),
        )
        note = f"The first {len(names)} of them stay in float, which gains {gain:.1f} dB on dark photographs."
        return self.apply(candidate, names).noting(note) if names else candidate


class StaticScales(Step):
    """One activation scale for all tokens is faster than one for each. It is used where it loses little."""

    key = "fixed_scales"

    def apply(self, candidate: Candidate, choice: Sequence[str]) -> Candidate:
        model = candidate.model
        _refuse_unknown(choice, model.static_scales)
        return candidate.after(self.key, choice, dataclasses.replace(model, plan=with_static_scales(model, choice)))

    def propose(self, candidate: Candidate) -> Proposals:
        if not _quantizes(candidate):
            return candidate
        candidate, per_token = self.tuner.scored(candidate, self.goal, "Measuring the plan")
        if not per_token.meets_budget:
            return candidate
        for names in self._options(candidate.model):
            static, score = self.tuner.scored(
                self.apply(candidate, names), self.goal, "Trying static activation scales"
            )
            other_loss = (per_token.out_of_domain_sqnr or 0) - (score.out_of_domain_sqnr or 0)
            if score.meets_budget and max(per_token.sqnr - score.sqnr, other_loss) <= _STATIC_MODEL_LOSS_DB:
                layers = sum(candidate.model.plan[name].scheme != STATIC for name in candidate.model.layer_db)
                yield static.noting(f"{len(names)} of {layers} linear layers have a static activation scale.")
                break
        yield candidate
        return candidate

    def _options(self, model: Calibrated) -> list[tuple[str, ...]]:
        """The most layers first. None without enough samples that calibration did not see, to show them safe."""
        tuner, losses = self.tuner, {name: scale.loss_db for name, scale in model.static_scales.items()}
        samples = (*tuner.validation.samples, *tuner.out_of_domain.samples) if tuner.out_of_domain else ()
        unseen = {sample.id for sample in samples} - {sample.id for sample in tuner.calibration}
        options = (tuple(name for name in losses if losses[name] <= most) for most in _STATIC_LAYER_LOSSES_DB)
        return list(filter(None, dict.fromkeys(options))) if len(unseen) >= _FEWEST_UNSEEN else []


class HadamardRotation(Step):
    """Calibrate again, rotating the inputs whose outliers move from token to token. It costs a little speed."""

    key = "mixed"

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        graph, tuner = candidate.uncalibrated, self.tuner
        return candidate.after(
            self.key, True, calibrate(graph, tuner.observed(graph), self.goal.settings, tuner.progress, True)
        )

    def propose(self, candidate: Candidate) -> Proposals:
        tuner, is_int8 = self.tuner, quantizes_activations(self.goal.settings) and _quantizes(candidate)
        may_gain = is_int8 and IntegerConvolutions.key not in candidate.recipe and tuner.calibration
        if not may_gain or not tuner.observed(candidate.uncalibrated):
            return candidate
        if MIXER not in (rotated := self.apply(candidate, True)).model.plan:
            return candidate
        candidate, before = tuner.scored(candidate, self.goal, "Measuring the plan")
        rotated, after = tuner.scored(rotated, self.goal, "Measuring the plan with rotated channels")
        if after.sqnr <= before.sqnr:
            return candidate
        rotated = rotated.noting(
            f"Hadamard rotation gained {after.sqnr - before.sqnr:.1f} dB more, for a little speed."
        )
        yield from [rotated] * after.meets_budget
        return rotated


class PrecisionFallback(Step):
    """Raise the most sensitive layers to a higher precision, as few as meet the budget."""

    key = "raised"

    def apply(self, candidate: Candidate, choice: Raised) -> Candidate:
        return candidate.after(self.key, choice, _with_fallback(candidate.model, choice))

    def propose(self, candidate: Candidate) -> Proposals:
        if not _quantizes(candidate):
            yield candidate
            return candidate
        tuner, goal, model = self.tuner, self.goal, candidate.model
        few, sizes = tuner.validation.every(-(-len(tuner.validation.samples) // _RANKING_SAMPLES)), _sizes(model)
        _, start = tuner.scored(candidate, goal, "Measuring the plan")
        least_db = start.sqnr + _CLOSER_DB * start.meets_budget  # if it met the budget, the test samples failed it

        def is_good(plan: Plan) -> bool:
            score = tuner.score(model, plan, goal, out_of_domain=False)
            return score.meets_budget and score.sqnr >= least_db

        def is_allowed(plan: Plan) -> bool:
            in_float = sum(size for name, size in sizes.items() if plan[name].scheme is None)
            return tuner.fits(model, plan, goal) and in_float <= _MOST_IN_FLOAT * sum(sizes.values())

        def quick_db(plan: Plan) -> float:
            return few.db(few.answers(tuner.open(model, plan, goal)))

        search = Search(model, sizes, quick_db, goal.search_seconds, tuner.progress)
        for _ in range(_MAX_SEARCHES):
            found = search.fewest(is_good, is_allowed)
            why = "to meet the budget" if found.good_enough else "as many as the precision and --max-size allow"
            note = f"{len(found.raised)} of {len(sizes)} layers were raised to a higher precision, {why}."
            raised = self.apply(candidate, found.raised).noting(*dict.fromkeys(search.notes), note)
            yield dataclasses.replace(raised, ranking=search.ranking)
            if not found.good_enough:
                break
            least_db = tuner.score(model, raised.model.plan, goal, out_of_domain=False).sqnr + _CLOSER_DB
        return candidate


STEPS: tuple[type[Step], ...] = (
    PackAndFuse,
    Calibration,
    IntegerConvolutions,
    FloatStem,
    StaticScales,
    HadamardRotation,
    PrecisionFallback,
)


def proposals(tuner: Tuner, goal: Goal) -> Iterator[Candidate]:
    """The fastest candidate that should meet the budget; then, for as long as more are asked for, closer ones."""
    candidate = _start(tuner)
    for step in STEPS:
        candidate = yield from step(tuner, goal).propose(candidate)


def replay(tuner: Tuner, goal: Goal, recipe: Recipe) -> Candidate:
    if unknown := {key for key, choice in recipe.items() if choice} - {step.key for step in STEPS}:
        raise OnnxpressError(f"The plan has the step {min(unknown)}, which this onnxpress lacks. Upgrade it.")
    candidate = _start(tuner)
    for step in STEPS:
        if choice := recipe.get(step.key, step.default):
            candidate = step(tuner, goal).apply(candidate, choice)
    return candidate


def reads_samples(recipe: Recipe) -> bool:
    """Whether other samples would lead to another file."""
    return any(recipe.get(step.key) for step in (Calibration, IntegerConvolutions, HadamardRotation))


def _start(tuner: Tuner) -> Candidate:
    return Candidate(Calibrated(tuner.rewritten.canonical, {}, {}, {}), tuner.rewritten.canonical)


def _quantizes(candidate: Candidate) -> bool:
    return any(choice.scheme for choice in candidate.model.plan.values())


def _sizes(model: Calibrated) -> dict[str, int]:
    """Of the quantized weights, in the graph's order."""
    places = {node: place for place, node in enumerate(model.graph.graph.all_nodes())}
    weights = [weight for weight in find_weights(model.graph) if model.plan[weight.name].scheme]
    weights.sort(key=lambda weight: min(places[site.node] for site in weight.sites))
    return {weight.name: weight.tensor.size for weight in weights}


def _with_fallback(model: Calibrated, raised: Raised) -> Calibrated:
    _refuse_unknown(list(raised), model.plan)
    layer_db = {name: db for name, db in model.layer_db.items() if name not in raised}
    return dataclasses.replace(model, plan=with_raised(model.plan, raised), layer_db=layer_db)


def _refuse_unknown(names: Sequence[str], known: Recipe) -> None:
    if unknown := set(names) - set(known):
        raise OnnxpressError(f"The plan names {min(unknown)}, which this model lacks. Build without --plan.")
