"""Retrieval figures against sentence-transformers' evaluator, and the faults that they are there to find."""

import dataclasses
import json
import math

import numpy as np
import pytest
from sentence_transformers import MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.evaluation import (
    EmbeddingSimilarityEvaluator,
    InformationRetrievalEvaluator,
)
from tiny_kinds import save_multi_vector, save_sparse
from tiny_models import command

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.data.reading import read_samples
from onnxpress.data.texts import every_text
from onnxpress.evaluation.retrieval import Expected, label_scores
from onnxpress.runtime.bundle import open_processor
from onnxpress.runtime.sample import SIMILAR_TEXTS


def labelled(rows):
    queries = {query: query for query in (row["query"] for row in rows)}
    relevant = {query: {r["document"] for r in rows if r["query"] == query and r["label"]} for query in queries}
    return queries, {row["document"]: row["document"] for row in rows}, relevant


def save_beir(folder, rows):
    queries, documents, relevant = labelled(rows)
    ids = {text: f"id{number}" for number, text in enumerate([*queries, *documents])}
    (folder / "qrels").mkdir(parents=True)
    corpus = [dict(zip(("title", "text"), text.split(" ", 1), strict=True), _id=ids[text]) for text in documents]
    asked = [{"_id": ids[text], "text": text} for text in queries] + [{"_id": "unjudged", "text": "a b"}]
    for name, records in (("corpus", corpus), ("queries", asked)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    lines = [f"{ids[query]}\t{ids[document]}\t1\n" for query in queries for document in relevant[query]]
    (folder / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    (folder / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\nunjudged\tid20\t1\n")
    return folder


def test_the_figures_are_those_of_the_librarys_evaluator(built, embedder, rows):
    evaluator = InformationRetrievalEvaluator(*labelled(rows), write_csv=False)
    expected = evaluator(SentenceTransformer(str(embedder)))
    exact, quantized = (file.fidelity.retrieval for file in built.files)
    assert (exact.queries, exact.documents, exact.own.overlap, exact.can_mix) == (12, 60, 1, True)
    for score, key in zip(exact.own.scores, ("cosine_ndcg@10", "cosine_recall@10"), strict=True):
        assert score.before == score.after == pytest.approx(expected[key])
        assert score.samples == 12 and score.before_interval[0] <= score.before <= score.before_interval[1]
    assert built.passed and quantized.met
    page = (built.bundle / "report.html").read_text()
    assert "nDCG@10" in page and "can be mixed" in (built.bundle / "README.md").read_text()
    assert not any(row["query"] in page for row in rows)


def test_the_overlap_is_that_of_a_plain_search_with_the_bundles_vectors(built, embedder, rows):
    queries, documents = (list(side) for side in labelled(rows)[:2])
    library, model = SentenceTransformer(str(embedder)), onnxpress.load(built.bundle, engine="onnxruntime")
    old, new = library.encode_document(documents), model.embed(documents, prompt_name="document")

    def top(query_vectors, among):
        return library.similarity(query_vectors, among).topk(10).indices.tolist()

    expected, asked = top(library.encode_query(queries), old), model.embed(queries, prompt_name="query")
    retrieval = built.files[1].fidelity.retrieval
    for search, among in ((retrieval.own, new), (retrieval.mixed, old)):
        kept = sum(len({*a} & {*b}) for a, b in zip(expected, top(asked, among), strict=True))
        assert search.overlap == pytest.approx(kept / 120)


def test_a_grade_is_the_gain():
    ((ndcg, recall),) = label_scores(np.arange(20).reshape(2, 10), [{0: 1, 2: 3, 15: 2}, {}])
    assert ndcg == pytest.approx((1 + 3 / 2) / (3 + 2 / math.log2(3) + 1 / 2))
    assert recall == pytest.approx(2 / 3)


def test_a_wrong_query_prompt_fails_the_search(embedder, pairs, tmp_path):
    wrong = onnxpress.build(embedder, tmp_path / "out", precision="fp32", prompts={"query": "z y x w v u t 1 2 3 4 5 "})
    result = onnxpress.verify(embedder, wrong.bundle, data=pairs)
    assert result.passed is False
    assert not result.comparisons[0].fidelity.retrieval.met and result.comparisons[0].fidelity.met
    assert any("top 10" in check.name and check.passed is False for check in result.checks)


def test_a_missed_overlap_makes_tuning_try_closer_plans(embedder, pairs, tmp_path):
    options = {"precision": "int4", "data": pairs, "samples": 32, "min_agreement": 0}
    loose = onnxpress.build(embedder, tmp_path / "a", min_overlap=0, **options).files[0]
    least = loose.fidelity.retrieval.own.overlap + 0.005
    strict = onnxpress.build(embedder, tmp_path / "b", min_overlap=least, **options).files[0]
    assert strict.fidelity.db > loose.fidelity.db + 2
    assert strict.passed == (strict.fidelity.retrieval.own.overlap >= least)


def test_stored_vectors_pass_only_if_they_are_those_of_the_documents(built, pairs, tmp_path, capsys):
    stored = tmp_path / "stored.npy"
    onnxpress.run(built.bundle, data=pairs, output=stored, column="text=document", prompt_name="document")
    finished = command(capsys, "verify", built.bundle, "--data", pairs, "--vectors", stored)
    assert finished.status == 0 and "among your stored vectors keep" in finished.out

    np.save(stored, np.load(stored)[::-1])
    finished = command(capsys, "verify", built.bundle, "--data", pairs, "--vectors", stored)
    assert finished.status == 1 and "should NOT be mixed" in finished.out
    np.save(stored, np.load(stored)[:, :32])
    assert onnxpress.verify(built.bundle, data=pairs, vectors=stored).passed is False


@pytest.mark.parametrize(
    "content", [np.zeros((59, 64)), np.zeros(60), np.full((60, 64), np.nan), np.zeros((60, 64), object), b"", b"text"]
)
def test_bad_stored_vectors_are_refused(built, pairs, tmp_path, content):
    path = tmp_path / "stored.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(OnnxpressError, match=r"stored\.npy"):
        onnxpress.verify(built.bundle, data=pairs, vectors=path)


def test_beirs_files_give_the_same_corpus_as_pairs(rows, pairs, tmp_path):
    from_beir = read_samples(save_beir(tmp_path / "set", rows), SIMILAR_TEXTS, {}, 256)
    assert from_beir.corpus == read_samples(pairs, SIMILAR_TEXTS, {}, 256).corpus
    assert {sample.text for sample in from_beir.samples} == {row["document"] for row in rows}


def test_a_drawn_corpus_keeps_the_relevant_documents_and_knows_their_rows(rows, tmp_path):
    drawn = read_samples(save_beir(tmp_path / "set", rows), SIMILAR_TEXTS, {}, 3)
    corpus, (_, _, relevant) = drawn.corpus, labelled(rows)
    assert (len(corpus.queries), len(corpus.documents), corpus.all_rows) == (3, 24, 60)
    assert [rows[row]["document"] for row in corpus.rows] == list(corpus.documents)
    for query, grades in zip(corpus.queries, corpus.relevance, strict=True):
        assert {corpus.documents[index] for index in grades} == relevant[query]
    assert any("not those of the whole set" in note for note in drawn.notes)


@pytest.mark.parametrize(
    ("names", "columns", "searches"),
    [
        (("question", "passage"), {}, True),
        (("a", "b"), {"query": "a", "document": "b"}, True),
        (("query", "document"), {"text": "query"}, False),
        (("sentence1", "sentence2", "score"), {}, False),
        (("a", "b", "score"), {"text": "a", "text_pair": "b"}, False),
    ],
)
def test_which_columns_make_a_search(names, columns, searches):
    found = read_samples([dict(zip(names, ("one", "two", 1), strict=False))], SIMILAR_TEXTS, columns, 8)
    assert (found.corpus is not None) == searches


def test_too_few_rows_are_said_to_prove_nothing(built, rows):
    result = onnxpress.verify(built.bundle, data=rows[:20])
    assert result.comparisons[0].fidelity.retrieval is None and "was not measured" in " ".join(result.notes)
    with pytest.raises(OnnxpressError, match="at least 8 queries"):
        onnxpress.verify(built.bundle, data=rows[:20], min_overlap=0.5)


@pytest.mark.parametrize(("save", "kind"), [(save_sparse, SparseEncoder), (save_multi_vector, MultiVectorEncoder)])
def test_sparse_and_multi_vector_embedders_are_scored_as_their_library_scores(save, kind, rows, pairs, tmp_path):
    library, (queries, documents, relevant) = kind(str(folder := save(tmp_path))), labelled(rows)
    queries, documents = list(queries), list(documents)
    top = library.similarity(library.encode_query(queries), library.encode_document(documents)).topk(10).indices
    grades = [{documents.index(text): 1 for text in relevant[query]} for query in queries]
    (file,) = onnxpress.build(folder, tmp_path / "out", precision="fp32", data=pairs, samples=16).files
    retrieval = dataclasses.asdict(file.fidelity.retrieval)
    assert retrieval["own"]["overlap"] == retrieval["mixed"]["overlap"] == 1
    assert retrieval["own"]["scores"][0]["after"] == pytest.approx(label_scores(top.numpy(), grades)[:, 0].mean())


@pytest.mark.parametrize(
    ("scores", "found", "is_sparse", "share"),
    [
        ([*range(30, 21, -1), *[5] * 11], [*range(9), 19], False, 1),  # another of those that tie for tenth place
        ([*range(30, 21, -1), *[5] * 11], range(9, 19), False, 0.1),
        ([*range(30, 10, -1)], [*range(9), 10], False, 0.9),
        (
            [3, 2, *[0] * 18],
            [0, *range(2, 11)],
            True,
            0.5,
        ),  # a document with no token of the query is no result
        ([0] * 20, range(10), True, 1),
    ],
)
def test_ties_are_no_loss_and_no_gain(scores, found, is_sparse, share):
    assert Expected.of(np.array(scores, np.float32), is_sparse).share_kept(np.array(found)) == pytest.approx(share)


def test_a_build_that_departs_from_its_checkpoint_promises_no_mixing(embedder, pairs, tmp_path, capsys):
    words = ["--data", pairs, "--precision", "fp32,int8", "--max-length", 12, "--min-overlap", 0.5]
    built = command(capsys, "build", embedder, "-o", tmp_path / "out", *words).out
    alone = command(capsys, "verify", tmp_path / "out", "--data", pairs).out
    for said in (built, alone, (tmp_path / "out/README.md").read_text()):
        assert "this bundle's options too" in said and "the two can be mixed" not in said
    assert "should NOT be mixed" in command(capsys, "verify", embedder, tmp_path / "out", "--data", pairs).out


def test_a_limit_that_a_prompt_fills_is_refused(embedder, tmp_path):
    with pytest.raises(OnnxpressError, match="leaves no room"):
        onnxpress.build(embedder, tmp_path / "out", max_length=6)


@pytest.mark.parametrize(
    ("more", "columns", "grade"),
    [
        ({"label": 0, "score": 2}, {"score": "score"}, {0: 2}),
        ({"relevance": 1, "score": 2}, {}, {0: 1}),
        ({"category": 3}, {}, {}),
        ({"category": 3}, {"label": "category"}, {0: 3}),
    ],
)
def test_which_column_is_the_relevance(more, columns, grade):
    assert read_samples([{"query": "a", "document": "b", **more}], SIMILAR_TEXTS, columns, 8).corpus.relevance == (
        grade,
    )


@pytest.mark.parametrize("label", ["inf", "high"])
def test_a_relevance_that_is_no_finite_number_is_refused(label):
    with pytest.raises(OnnxpressError, match="not a relevance"):
        read_samples([{"query": "a", "document": "b", "label": label}], SIMILAR_TEXTS, {}, 8)


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_a_search_ranks_by_the_models_own_similarity(embedder, rows, pairs, tmp_path, similarity):
    library = SentenceTransformer(str(embedder), similarity_fn_name=similarity)
    library.save(str(tmp_path / "model"))
    expected = InformationRetrievalEvaluator(*labelled(rows), write_csv=False)(library)
    (file,) = onnxpress.build(tmp_path / "model", tmp_path / "out", precision="fp32", data=pairs, samples=16).files
    assert file.fidelity.retrieval.own.scores[0].after == pytest.approx(expected[f"{similarity}_ndcg@10"])


def test_beirs_files_give_trimming_their_queries_and_documents(built, rows, tmp_path):
    found = set(every_text(save_beir(tmp_path / "set", rows), {}, open_processor(built.bundle)))
    assert found == {row[side] for row in rows for side in ("query", "document")} | {"a b"}


def test_scored_pairs_get_the_spearman_of_the_librarys_evaluator(built, embedder, rows):
    columns = [row["query"] for row in rows], [row["document"] for row in rows], [n % 7 for n in range(len(rows))]
    data = [dict(zip(("sentence1", "sentence2", "score"), row, strict=True)) for row in zip(*columns, strict=True)]
    expected = EmbeddingSimilarityEvaluator(*columns, write_csv=False)(SentenceTransformer(str(embedder)))
    score = onnxpress.verify(embedder, built.bundle / "onnx/model.onnx", data=data).comparisons[0].fidelity.score
    assert (score.measure, score.samples) == ("Spearman", 60)
    assert score.after == pytest.approx(expected["spearman_cosine"], abs=1e-3)
