"""Search a corpus with the original and with a new embedder, and compare each query's top 10."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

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
_DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)


def why_no_search(corpus: Corpus | None, is_asked_for: bool) -> str:
    """Return a note if the corpus is too small to tell anything. If a search was asked for, its absence is refused."""
    needs = f"at least {_FEWEST_QUERIES} queries and {_FEWEST_DOCUMENTS} documents"
    if corpus is not None and len(corpus.queries) >= _FEWEST_QUERIES and len(corpus.documents) >= _FEWEST_DOCUMENTS:
        return ""
    if is_asked_for:
        raise OnnxpressError(
            f"--min-overlap and --vectors are for an embedder of texts, and need --data with {needs}: a file with the "
            "columns query and document, or a folder in BEIR's layout."
        )
    return "" if corpus is None else f"Retrieval was not measured: that takes {needs}."


class Searcher:
    """Searches with the original once, and compares any number of models with it."""

    def __init__(
        self, corpus: Corpus, processor: Processor, original: Runner, least: float | None, stored: Array | None = None
    ) -> None:
        """`stored` holds the user's own vectors of the documents, which take the original's place in a mixed search."""
        self._corpus, self._processor, self._budget = corpus, processor, LEAST_OVERLAP if least is None else least
        queries, documents = self._embedded(processor, original)
        self._expected = self._top(processor, queries, documents)
        self._old_documents, self._has_stored = documents if stored is None else list(stored), stored is not None

    def compare(self, run: Runner, processor: Processor | None = None) -> Retrieval:
        queries, documents = self._embedded(processor := processor or self._processor, run)
        own, mixed = self._search(self._top(processor, queries, documents)), None
        if width(queries[0]) == width(self._old_documents[0]):  # the old index keeps its own measure of similarity
            mixed = self._search(self._top(self._processor, queries, self._old_documents))
        return Retrieval(len(queries), len(documents), self._budget, own, mixed, self._has_stored)

    def _embedded(self, processor: Processor, run: Runner) -> tuple[list[Embedding], list[Embedding]]:
        queries = embedded(processor, run, self._corpus.queries, QUERY_PROMPTS)
        return queries, embedded(processor, run, self._corpus.documents, DOCUMENT_PROMPTS)

    def _top(self, processor: Processor, queries: Sequence[Embedding], documents: Sequence[Embedding]) -> Array:
        return np.argsort(-similarities(processor, queries, documents), axis=1, kind="stable")[:, :TOP]

    def _search(self, found: Array) -> Search:
        shares = np.array([len({*a} & {*b}) / TOP for a, b in zip(self._expected, found, strict=True)])
        overlap = paired_score("overlap", np.ones(len(shares)), shares, mean)
        before, after = (label_scores(top, self._corpus.relevance) for top in (self._expected, found))
        measures = enumerate((f"nDCG@{TOP}", f"recall@{TOP}")) if len(before) else ()
        scores = tuple(paired_score(name, before[:, at], after[:, at], mean) for at, name in measures)
        return Search(overlap.after, overlap.after_interval, scores)


def label_scores(top: Array, relevance: Sequence[Mapping[int, float]]) -> Array:
    """Return nDCG and recall for each query that has a relevant document. A grade is the gain, as in trec_eval."""
    rows = []
    for found, grades in ((found, grades) for found, grades in zip(top, relevance, strict=True) if grades):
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
