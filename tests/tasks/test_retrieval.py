"""Sparse and multi-vector embeddings."""

import numpy as np
import onnx
import pytest
import sentence_transformers
from tiny_kinds import save_multi_vector, save_sparse
from tiny_models import WORDS, save_bert

import onnxpress
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import multi_vector_embedding

TEXTS = ["good", "the bad film, the good film.", "a " * 100]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "pooling_strategy": "sum",
            "activation_function": "log1p_relu",
            "max_active_dims": 9,
            "prompts": {"query": "q "},
        },
    ],
)
def test_sparse_weights_are_the_librarys(tmp_path, options):
    folder = save_sparse(tmp_path, **options)
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32,int8", samples=16)
    assert (result.task, result.passed) == ("sparse-embedding", True)
    found = onnxpress.load(result.bundle, precision="fp32")(TEXTS, prompt_name="query")
    expected = sentence_transformers.SparseEncoder(str(folder)).encode_query(TEXTS).to_dense().tolist()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.sparse == pytest.approx({id: weight for id, weight in enumerate(theirs) if weight}, abs=1e-4)
    outputs = onnx.load(result.bundle / result.files[0].path).graph.output
    assert [len(output.type.tensor_type.shape.dim) for output in outputs] == [2]


def test_a_plain_masked_language_model_can_be_asked_for_sparse_weights(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForMaskedLM")
    result = onnxpress.build(folder, tmp_path / "out", task="sparse-embedding", precision="fp32", samples=8)
    assert result.passed
    assert result.library_checks and all(check.passed for check in result.library_checks), result.library


@pytest.mark.parametrize(
    "options",
    [
        {
            "query_expansion": {"strategy": "fixed", "length": 12},
            "document_length": 20,
            "mask": {"skiplist_words": [",", "."]},
        },
        {"query_expansion": {"strategy": "min", "length": 8, "attend": True, "token": "?"}, "query_length": 16},
        {"mask": {"keep_only_token_ids": [WORDS.index("good"), WORDS.index("[CLS]"), WORDS.index("a")]}},
    ],
)
def test_the_vectors_of_queries_and_documents_are_the_librarys(tmp_path, options):
    folder = save_multi_vector(tmp_path, **options)
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32,int8", samples=24, min_agreement=0.9)
    assert (result.task, result.passed) == ("multi-vector-embedding", True)
    assert onnxpress.verify(result.bundle).passed
    library = sentence_transformers.MultiVectorEncoder(str(folder))
    for precision, error in (("fp32", 1e-5), ("int8", 0.05)):
        model = onnxpress.load(result.bundle, precision=precision)
        for name, encode in (("query", library.encode_query), (None, library.encode_document)):
            for ours, theirs in zip(model(TEXTS, prompt_name=name), encode(TEXTS), strict=True):
                np.testing.assert_allclose(ours.vectors, np.array(theirs.tolist()), atol=error)


def test_maxsim_agreement_falls_when_documents_change_places():
    def answers(*lengths):
        query = Answer(np.eye(2), Sample(is_query=True))
        return [query, *(Answer(np.array([[length, 0.0], [0.0, 1.0]]), Sample()) for length in lengths)]

    agreement = multi_vector_embedding.TASK.metric.agreement
    assert agreement(answers(1, 2, 3), answers(2, 4, 9)) == pytest.approx(1)
    assert agreement(answers(1, 2, 3), answers(3, 2, 1)) == pytest.approx(-1)
