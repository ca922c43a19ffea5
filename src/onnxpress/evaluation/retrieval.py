"""Search a corpus with the original and with a new embedder, and compare each query's top 10."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.answer_kinds import SPARSE
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.fidelity import paired_score
from onnxpress.evaluation.similarities import DOCUMENT_PROMPTS, QUERY_PROMPTS, Embedding, embedded, similarities, width
from onnxpress.results import Check, Retrieval, Search
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Corpus
from onnxpress.runtime.tasks.scoring import mean
from onnxpress.runtime.tensors import Array, Runner

TOP, LEAST_OVERLAP = 10, 0.9
_FEWEST_QUERIES, _FEWEST_DOCUMENTS = 8, 3 * TOP
_TIE = 1e-6  # scores that differ by this share of the best one differ only by rounding
_DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)


def why_no_search(corpus: Corpus | None, is_asked_for: bool) -> str:
    """Return a note if the corpus is too small to measure retrieval. Raise instead if the user asked for that."""
    needs = f"at least {_FEWEST_QUERIES} queries and {_FEWEST_DOCUMENTS} documents"
    if corpus is not None and len(corpus.queries) >= _FEWEST_QUERIES and len(corpus.documents) >= _FEWEST_DOCUMENTS:
        return ""
    if is_asked_for:
        raise OnnxpressError(
            f"--min-overlap and --vectors are for an embedder of texts, and need --data with {needs}: a file with the "
            "columns query and document, or a folder in BEIR's layout."
        )
    return "" if corpus is None else f"Retrieval was not measured: that takes {needs}."


@dataclass(frozen=True)
class Expected:
    """The original's results for one query. Documents that tie for the last places can stand in for each other."""

    top: Array
    clear: frozenset[int]  # the results that score above the last one
    tied: Array  # every document that scores as the last result does
    places: int  # how many results there are; a sparse query can match fewer than ten documents

    @classmethod
    def of(cls, scores: Array, is_sparse: bool) -> Expected:
        top = _top(scores)
        if not len(results := top[scores[top] != 0] if is_sparse else top):
            return cls(top, frozenset(), results, 0)
        gaps, tolerance = scores - scores[results[-1]], _TIE * np.abs(scores[results]).max()
        clear = frozenset(results[gaps[results] > tolerance].tolist())
        return cls(top, clear, np.flatnonzero(np.abs(gaps) <= tolerance), len(results))

    def share_kept(self, found: Array) -> float:
        tied = min(int(np.isin(found, self.tied).sum()), self.places - len(self.clear))
        return (len(self.clear.intersection(found.tolist())) + tied) / self.places if self.places else 1.0


class Searcher:
    """Searches with the original once, and compares any number of models with it."""

    def __init__(
        self,
        corpus: Corpus,
        processor: Processor,
        original: Runner,
        least: float | None,
        stored: Array | None = None,
        departs: bool = False,
    ) -> None:
        """A mixed search runs new query vectors against old document vectors: `stored`, or else the original's.

        `departs` says that the original runs with build options that change its vectors. No existing index holds
        those, so there is then no mixed search without `stored`.
        """
        self._corpus, self._processor, self._budget = corpus, processor, LEAST_OVERLAP if least is None else least
        queries, documents = self._embedded(processor, original)
        is_sparse = processor.task.answer is SPARSE
        self._expected = [Expected.of(scores, is_sparse) for scores in similarities(processor, queries, documents)]
        self._old_documents, self._has_stored = documents if stored is None else list(stored), stored is not None
        self._departs = departs and stored is None

    def compare(self, run: Runner, processor: Processor) -> Retrieval:
        queries, documents = self._embedded(processor, run)
        own, mixed = self._search(processor, queries, documents), None
        if not self._departs and width(queries[0]) == width(self._old_documents[0]):
            mixed = self._search(self._processor, queries, self._old_documents)  # by the old index's own similarity
        return Retrieval(len(queries), len(documents), self._budget, own, mixed, self._has_stored, self._departs)

    def _embedded(self, processor: Processor, run: Runner) -> tuple[list[Embedding], list[Embedding]]:
        queries = embedded(processor, run, self._corpus.queries, QUERY_PROMPTS)
        return queries, embedded(processor, run, self._corpus.documents, DOCUMENT_PROMPTS)

    def _search(self, processor: Processor, queries: Sequence[Embedding], documents: Sequence[Embedding]) -> Search:
        found = np.array([_top(scores) for scores in similarities(processor, queries, documents)])
        shares = np.array([expected.share_kept(top) for expected, top in zip(self._expected, found, strict=True)])
        overlap = paired_score("overlap", np.ones(len(shares)), shares, mean)
        originals = np.array([expected.top for expected in self._expected])
        before, after = (label_scores(top, self._corpus.relevance) for top in (originals, found))
        measures = enumerate((f"nDCG@{TOP}", f"recall@{TOP}")) if len(before) else ()
        scores = tuple(paired_score(name, before[:, at], after[:, at], mean) for at, name in measures)
        return Search(overlap.after, overlap.after_interval, scores)


def _top(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")[:TOP].copy()  # a view would keep the whole order in memory


def label_scores(top: Array, relevance: Sequence[Mapping[int, float]]) -> Array:
    """Return nDCG and recall for each query that has a relevant document. A grade is the gain, as in trec_eval."""
    rows = []
    for found, grades in zip(top, relevance, strict=True):
        if not grades:
            continue
        gains, best = np.array([grades.get(index, 0) for index in found]), sorted(grades.values(), reverse=True)[:TOP]
        rows.append((gains @ _DISCOUNTS / (best @ _DISCOUNTS[: len(best)]), np.count_nonzero(gains) / len(grades)))
    return np.array(rows)


def retrieval_checks(retrieval: Retrieval | None) -> Iterator[Check]:
    if retrieval is None:
        return
    needs = f"of the original's, and {retrieval.budget:.0%} is needed; see --min-overlap"
    note = "" if retrieval.met else f"it keeps {retrieval.own.overlap:.1%} {needs}"
    yield Check(f"the top {TOP} of {retrieval.queries:,} searches", retrieval.met, note=note)
    if retrieval.has_stored_vectors:
        why = f"it keeps {retrieval.mixed.overlap:.1%} {needs}" if retrieval.mixed else "they are of another size"
        yield Check(
            f"the top {TOP} among your stored vectors", retrieval.can_mix, note="" if retrieval.can_mix else why
        )
