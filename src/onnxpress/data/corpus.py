"""Make a corpus to search from rows that each pair a query with a document."""

from __future__ import annotations

from onnxpress.data.records import RecordReader, Usable, choose_runs
from onnxpress.data.rows import shown
from onnxpress.data.values import as_score
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.sample import Corpus, Sample

DOCUMENTS_A_SAMPLE = 8  # a search needs more documents than the other measures need samples


def corpus_of_pairs(reader: RecordReader, limit: int) -> Corpus:
    """Pool the documents of all rows into one corpus. A row's label or score is its document's relevance."""
    chosen, available = choose_runs(reader.usable(), DOCUMENTS_A_SAMPLE * limit, lambda row: row.fields["text"])
    if available > len(chosen):
        reader.notes.append(f"The search uses {len(chosen):,} of {available:,} rows; see --samples.")
    places: dict[str, tuple[int, int]] = {}  # by text: the document's index, and its first row
    relevance: dict[str, dict[int, float]] = {}
    for row in chosen:
        index, _ = places.setdefault(row.fields["text_pair"], (len(places), row.number - 1))
        grades = relevance.setdefault(row.fields["text"], {})
        if (grade := _grade(row)) > 0:
            grades[index] = max(grade, grades.get(index, 0))
    first_rows = tuple(row for _, row in places.values())
    return Corpus(tuple(relevance), tuple(places), tuple(relevance.values()), first_rows, reader.row_count)


def document_sample(document: str, row: int) -> Sample:
    return Sample(document, row=f"document {row + 1}")


def _grade(row: Usable) -> float:
    given = row.fields.get("label") or row.fields.get("score")
    try:
        return as_score(given, row.source.separator) or 0
    except ValueError:
        raise OnnxpressError(
            f"{row.source.where}: the label {shown(given)} is not a relevance such as 0 or 1. Correct it, or pass "
            "--column label= to search without labels."
        ) from None
