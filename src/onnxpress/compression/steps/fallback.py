"""Precision fallback, the last step: keep the most sensitive layers in a higher precision."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from onnxpress.compression.calibration import Calibrated
from onnxpress.compression.search import FallbackSearch, Raised, with_raised
from onnxpress.compression.tuner import Candidate, Tuner, refuse_unknown
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.sites import find_weights

RAISED = "raised"
_RANKING_SAMPLES = 12
_MOST_IN_FLOAT = 0.5  # of the quantized values; beyond that the file would not be what its name says
_CLOSER_DB, _MAX_SEARCHES = 3.0, 3


def apply_fallback(tuner: Tuner, candidate: Candidate, raised: Raised) -> Candidate:
    return candidate.after(RAISED, raised, with_fallback(candidate.model, raised))


def with_layers_raised(tuner: Tuner, candidate: Candidate) -> Iterator[Candidate]:
    """Yield candidates with the fewest layers in higher precision for the budget, then with half the squared error."""
    model = candidate.model
    few, sizes = tuner.few(_RANKING_SAMPLES), _sizes(model)
    start = tuner.score(candidate)
    # A candidate that meets the budget gets here only if the test samples failed it, so ask for more.
    least_db = start.sqnr + (_CLOSER_DB if start.meets_budget else 0)

    def is_good(plan: Plan) -> bool:
        score = tuner.measure(model, plan, out_of_domain=False)
        return score.meets_budget and score.sqnr >= least_db

    def is_allowed(plan: Plan) -> bool:
        in_float = sum(size for name, size in sizes.items() if plan[name].scheme is None)
        return tuner.fits(model, plan) and in_float <= _MOST_IN_FLOAT * sum(sizes.values())

    quick_db = functools.partial(tuner.sqnr, few, model)
    search = FallbackSearch(model, sizes, quick_db, tuner.goal.search_seconds, tuner.progress)
    for _ in range(_MAX_SEARCHES):
        found = search.fewest(is_good, is_allowed)
        why = "to meet the budget" if found.good_enough else "as many as the precision and --max-size allow"
        note = f"{len(found.raised)} of {len(sizes)} layers were raised to a higher precision, {why}."
        raised = apply_fallback(tuner, candidate, found.raised).noting(*dict.fromkeys(search.notes), note)
        yield dataclasses.replace(raised, ranking=search.ranking)
        if not found.good_enough:
            return
        least_db = tuner.measure(model, raised.model.plan, out_of_domain=False).sqnr + _CLOSER_DB


def _sizes(model: Calibrated) -> dict[str, int]:
    """Return each quantized weight's number of elements, in the graph's order."""
    places = {node: place for place, node in enumerate(model.graph.graph.all_nodes())}
    weights = [weight for weight in find_weights(model.graph) if model.plan[weight.name].scheme]
    weights.sort(key=lambda weight: min(places[site.node] for site in weight.sites))
    return {weight.name: weight.tensor.size for weight in weights}


def with_fallback(model: Calibrated, raised: Raised) -> Calibrated:
    refuse_unknown(list(raised), model.plan)
    layer_db = {name: db for name, db in model.layer_db.items() if name not in raised}
    return dataclasses.replace(model, plan=with_raised(model.plan, raised), layer_db=layer_db)
