"""Format sizes, times and accuracy figures for the terminal, the report and the model card."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress.results import EXACT_DB, Fidelity, Retrieval, Search, WeightReport

_UNITS = ((10**9, "GB", 2), (10**6, "MB", 1), (10**3, "kB", 1), (1, "B", 0))


def size(count: int) -> str:
    return next(f"{count / unit:,.{digits}f} {name}" for unit, name, digits in _UNITS if count >= unit or unit == 1)


def decibels(db: float | None) -> str:
    if db is None:
        return ""
    return "exact" if db >= EXACT_DB else "no match" if db <= -EXACT_DB else f"{db:.1f} dB"


def percent(db: float) -> str:
    """Format a signal-to-error ratio in dB as a relative error in percent."""
    share = 100 * 10 ** (-db / 20)
    return "under 0.01%" if share < 0.01 else f"{share:.2g}%" if share < 10 else f"{share:.0f}%"


def closeness(fidelity: Fidelity) -> str:
    error = f", {percent(fidelity.db)} error" if 0 < fidelity.db < EXACT_DB else ""
    return decibels(fidelity.db) + error + ("" if fidelity.divergence is None else f", KL {fidelity.divergence:.2g}")


def milliseconds(time: float) -> str:
    return f"{time:,.1f} ms" if time >= 1 else f"{time:.2g} ms"


def agreement(fidelity: Fidelity) -> str:
    """Format the agreement with enough digits that a near miss does not round up to the budget."""
    value, budget = fidelity.agreement, fidelity.budget
    digits = next((count for count in (4, 5, 6) if (round(value, count) < budget) == (value < budget)), 4)
    return f"{value:.{digits}f}"


def interval(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.3f} to {bounds[1]:.3f}"


def left_alone(weights: Sequence[WeightReport]) -> dict[tuple[str, str], list[str]]:
    """Group the names of the weights that are not in the requested precision by (storage type, reason)."""
    groups: dict[tuple[str, str], list[str]] = {}
    for weight in weights:
        if weight.reason:
            groups.setdefault((weight.stored_as, weight.reason), []).append(weight.name)
    return groups


def retrieval_sentences(retrieval: Retrieval) -> list[str]:
    """Say whether search results hold, and whether old and new vectors can share an index."""

    def kept(search: Search) -> str:
        low, high = search.overlap_interval
        return f"{search.overlap:.1%} ({low:.1%} to {high:.1%}) of the original's top 10"

    among = f"Searching {retrieval.documents:,} documents with {retrieval.queries:,} queries"
    own = f"{among} keeps {kept(retrieval.own)}; the budget is {retrieval.budget:.0%}."
    old = "your stored vectors" if retrieval.has_stored_vectors else "the original's document vectors"
    if retrieval.departs:
        way = "To compare with the checkpoint as it is, and with its vectors, give both to `onnxpress verify`."
        return [own, f"The original searched with this bundle's options too. {way}"]
    if retrieval.mixed is None:
        return [own, f"New query vectors can NOT be mixed with {old}, which are of another size."]
    verdict = "can be mixed" if retrieval.can_mix else "should NOT be mixed; embed the documents again"
    return [own, f"New queries among {old} keep {kept(retrieval.mixed)}, so the two {verdict}."]


def retrieval_rows(retrieval: Retrieval) -> list[list[str]]:
    """Return a table of the scores against the labels with their 95% intervals, its header first. It may be empty."""
    rows = []
    for at, score in enumerate(retrieval.own.scores):
        cells = [f"{score.before:.4f} ({interval(score.before_interval)})"]
        for own in (search.scores[at] for search in filter(None, (retrieval.own, retrieval.mixed))):
            low, high = own.change_interval
            cells += [f"{own.after:.4f} ({interval(own.after_interval)})", f"{low:+.3f} to {high:+.3f}"]
        rows.append([score.measure, *cells])
    header = ["original", "new", "change", *(("mixed", "change") if retrieval.mixed else ())]
    return [[f"{retrieval.own.scores[0].samples:,} queries", *header], *rows] if rows else []
