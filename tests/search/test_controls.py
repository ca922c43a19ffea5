"""max_length, dimensions, normalize and a default prompt, through each interface, against sentence-transformers."""

import json

import httpx
import numpy as np
import pytest
from huggingface_hub import InferenceClient
from released_bundles import KEPT
from sentence_transformers import SentenceTransformer
from tiny_kinds import save_sparse
from tiny_models import command, save_bert

import onnxpress
from onnxpress import OnnxpressError

TEXTS = ["the good film was bad , a b c d e f g h", "bad"]


@pytest.fixture(scope="module")
def expected(embedder):
    library = SentenceTransformer(str(embedder))
    library.max_seq_length = 9
    return library.encode(TEXTS, prompt_name="query", truncate_dim=16, normalize_embeddings=True)


OPTIONS = {"prompt_name": "query", "max_length": 9, "dimensions": 16, "normalize": True}


def test_a_call_and_embed(built, expected):
    model = onnxpress.load(built.bundle, precision="fp32")
    predictions = model(TEXTS, **OPTIONS)
    np.testing.assert_allclose([item.vector for item in predictions], expected, atol=1e-5)
    np.testing.assert_allclose(model.embed(TEXTS, **OPTIONS), expected, atol=1e-5)
    assert [item.truncated for item in (*predictions, *model(TEXTS))] == [True, False, False, False]


def test_the_command(built, expected, capsys):
    flags = ["--prompt-name", "query", "--max-length", 9, "--dimensions", 16, "--normalize", "--precision", "fp32"]
    printed = json.loads(command(capsys, "run", built.bundle, *TEXTS, *flags, "--json").out)
    np.testing.assert_allclose([item["vector"] for item in printed], expected, atol=1e-5)


def test_a_servers_defaults_hold_on_every_route_until_a_request_gives_its_own(built, expected):
    with onnxpress.serve(built.bundle, port=0, precision="fp32", **OPTIONS) as server:
        answer = httpx.post(f"{server.url}embed", json={"inputs": TEXTS})
        assert answer.headers["X-Truncated-Inputs"] == "1"
        data = httpx.post(f"{server.url}v1/embeddings", json={"input": TEXTS}).json()["data"]
        predictions = httpx.post(f"{server.url}predict", json={"inputs": TEXTS}).json()["predictions"]
        for vectors in (answer.json(), [row["embedding"] for row in data], [row["vector"] for row in predictions]):
            np.testing.assert_allclose(vectors, expected, atol=1e-5)
        assert np.shape(httpx.post(f"{server.url}embed", json={"inputs": "a", "dimensions": 4}).json()) == (1, 4)
        assert httpx.post(f"{server.url}embed", json={"inputs": TEXTS, "truncate": False}).status_code == 413


def test_embed_through_the_hubs_client(built, embedder):
    library = SentenceTransformer(str(embedder))
    with onnxpress.serve(built.bundle, port=0, precision="fp32") as server:
        client = InferenceClient(f"{server.url}embed")
        for keywords in ({}, {"normalize": False, "prompt_name": "query", "dimensions": 8, "truncate": True}):
            normalizes, prompt, size = (
                keywords.get("normalize", True),
                *map(keywords.get, ("prompt_name", "dimensions")),
            )
            theirs = library.encode(TEXTS, prompt_name=prompt, truncate_dim=size, normalize_embeddings=normalizes)
            np.testing.assert_allclose(client.feature_extraction(TEXTS, **keywords), theirs, atol=1e-5)
        for body in ({"inputs": []}, {"inputs": [[1, 2]]}, {"inputs": "a", "truncation_direction": "Left"}):
            refused = httpx.post(f"{server.url}embed", json=body)
            assert refused.status_code == 400 and {"error", "error_type"} <= refused.json().keys()


def test_a_normalizing_graph_keeps_unit_vectors_and_cannot_be_asked_for_others(embedder, tmp_path):
    from sentence_transformers.base.modules import Normalize

    SentenceTransformer(modules=[*SentenceTransformer(str(embedder)), Normalize()]).save(str(tmp_path / "m"))
    bundle = onnxpress.build(tmp_path / "m", tmp_path / "out", precision="fp32", verify=False).bundle
    model = onnxpress.load(bundle)
    assert np.linalg.norm(model.embed("a", dimensions=8)) == pytest.approx(1)
    np.testing.assert_array_equal(model.embed("a", dimensions=8, normalize=False), model.embed("a")[:, :8])
    with onnxpress.serve(bundle, port=0) as server:
        assert httpx.post(f"{server.url}embed", json={"inputs": "a", "normalize": False}).status_code == 400


def test_embed_sparse(tmp_path):
    from sentence_transformers import SparseEncoder

    bundle = onnxpress.build(folder := save_sparse(tmp_path), tmp_path / "out", precision="fp32", verify=False).bundle
    with onnxpress.serve(bundle, port=0) as server:
        rows = httpx.post(f"{server.url}embed_sparse", json={"inputs": TEXTS}).json()
    for row, theirs in zip(rows, SparseEncoder(str(folder)).encode(TEXTS).to_dense().numpy(), strict=True):
        assert [entry["index"] for entry in row] == np.flatnonzero(theirs).tolist()
        np.testing.assert_allclose([entry["value"] for entry in row], theirs[theirs > 0], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"max_length": 49}, "own 48"), ({"max_length": 3}, "from 4"), ({"dimensions": 65}, "at most 64")],
)
def test_impossible_options_are_refused_by_a_call_and_before_serving(built, options, named):
    for function in (onnxpress.load(built.bundle), lambda _, **given: onnxpress.asgi_app(built.bundle, **given)):
        with pytest.raises(OnnxpressError, match=named):
            function("a", **options)


def test_a_ranking_prompt_stays_whole_under_a_lower_limit():
    model, long = onnxpress.load(KEPT / "format-2/ranker"), "word " * 40
    (cut,), (whole,) = model([long], query="a", max_length=60), model([long], query="a")
    assert cut.truncated and not whole.truncated and cut.score != whole.score
    with pytest.raises(OnnxpressError, match="gives no vector"):
        model(["a"], query="a", dimensions=2)


def test_build_sets_the_bundles_own_limit(tmp_path):
    library = SentenceTransformer(str(save_bert(tmp_path / "base")))
    library.max_seq_length = 8
    library.save(str(tmp_path / "m"))
    result = onnxpress.build(tmp_path / "m", tmp_path / "out", precision="fp32", max_length=20, samples=8)
    assert result.passed and "--max-length" in result.departures[0]
    library.max_seq_length, long = 20, ["a b c " * 10]
    np.testing.assert_allclose(onnxpress.load(result.bundle).embed(long), library.encode(long), atol=1e-5)
    assert json.loads((result.bundle / "tokenizer.json").read_bytes())["truncation"]["max_length"] == 20
    with pytest.raises(OnnxpressError, match="at most 48"):
        onnxpress.build(tmp_path / "m", tmp_path / "out", max_length=49)
