"""Read a retrieval set in BEIR's layout: corpus.jsonl, queries.jsonl and, for labels, qrels/test.tsv."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnxpress.data.columns import name_key
from onnxpress.data.corpus import DOCUMENTS_A_SAMPLE
from onnxpress.data.formats.json_files import json_rows
from onnxpress.data.formats.tables import table_rows
from onnxpress.data.records import choose
from onnxpress.data.rows import Row, shown
from onnxpress.data.values import as_label, as_score, as_text
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.sample import Corpus

_CORPUS, _QUERIES = "corpus.jsonl", "queries.jsonl"
_Grades = dict[str, dict[str, float]]  # by the query's id, and then by the document's


def is_beir(path: Path) -> bool:
    return (path / _CORPUS).is_file() or (path / _QUERIES).is_file()


def read_beir(folder: Path, limit: int, notes: list[str]) -> Corpus:
    """Draw at most `limit` queries. All their relevant documents are kept, and random others fill the corpus up."""
    grades = _grades(folder, notes)
    asked = ((id, text) for id, text in _records(folder / _QUERIES, notes) if text and (not grades or id in grades))
    queries, all_queries = choose(asked, limit)
    wanted = {document for id, _ in queries for document in grades.get(id, ())}
    relevant, all_rows = list[tuple[int, str, str]](), 0

    def others() -> Iterator[tuple[int, str, str]]:
        nonlocal all_rows
        for all_rows, (id, text) in enumerate(_records(folder / _CORPUS, notes), 1):
            if id in wanted:
                relevant.append((all_rows - 1, id, text))
            elif text:
                yield all_rows - 1, id, text

    drawn, available = choose(others(), max(DOCUMENTS_A_SAMPLE * limit - len(wanted), limit))
    documents = sorted([*drawn, *relevant])
    if not queries or not documents:
        raise OnnxpressError(f"{folder} has no documents, or no query whose id is in its qrels. Check the three files.")
    if all_queries > len(queries) or available > len(drawn):
        notes.append(
            f"The search uses {len(queries):,} of {all_queries:,} queries and {len(documents):,} of {all_rows:,} "
            "documents, so its scores are not those of the whole set; see --samples."
        )
    places = {id: index for index, (_, id, _) in enumerate(documents)}
    if missing := wanted - places.keys():
        notes.append(f"{len(missing):,} relevant documents are not in {_CORPUS}, and do not count.")
    relevance = (
        {places[own]: grade for own, grade in grades.get(id, {}).items() if own in places} for id, _ in queries
    )
    rows, _, texts = zip(*documents, strict=True)
    return Corpus(tuple(text for _, text in queries), texts, tuple(relevance), rows, all_rows)


def beir_texts(folder: Path) -> Iterator[str]:
    return (text for name in (_QUERIES, _CORPUS) for _, text in _records(folder / name, []))


def _records(path: Path, notes: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each record's id, and its title and text joined by a space, as BEIR's own loader joins them."""
    if not path.is_file():
        raise OnnxpressError(f"{path} is missing. BEIR's layout has {_CORPUS}, {_QUERIES} and qrels/test.tsv.")
    for row in json_rows(path, notes):
        id, title, text = _fields(row, "_id", "title", "text", optional=("title",))
        try:
            yield as_label(id) or "", " ".join(filter(None, (as_text(title), as_text(text))))
        except ValueError as error:
            raise OnnxpressError(f"{row.where}: a field {error}. Give texts for _id, title and text.") from None


def _grades(folder: Path, notes: list[str]) -> _Grades:
    files = sorted([*folder.glob("qrels/*.tsv"), *folder.glob("qrels*.tsv")])
    if len(files := [file for file in files if file.stem == "test"] or files) > 1:
        names = ", ".join(file.name for file in files)
        raise OnnxpressError(f"{folder} has several files of labels ({names}). Name the one to use qrels/test.tsv.")
    grades: _Grades = {}
    for file in files:
        notes.append(f"The labels are those of {file.relative_to(folder).as_posix()}.")
        for row in table_rows(file, {}, notes):
            query, document, score = _fields(row, "query-id", "corpus-id", "score")
            try:
                own, grade = grades.setdefault(as_label(query) or "", {}), as_score(score, row.separator) or 0
            except ValueError as error:
                raise OnnxpressError(f"{row.where}: the score {shown(score)} {error}. Correct it.") from None
            if grade > 0:
                own[as_label(document) or ""] = grade
    return grades


def _fields(row: Row, *names: str, optional: tuple[str, ...] = ()) -> list[object]:
    if row.fault:
        raise OnnxpressError(row.fault)
    values = dict(zip(map(name_key, row.names or ()), row.values, strict=False))
    if missing := [name for name in names if name_key(name) not in values and name not in optional]:
        raise OnnxpressError(f"{row.where}: there is no {missing[0]}. BEIR's layout has {', '.join(names)} here.")
    return [values.get(name_key(name)) for name in names]
