"""Each protocol, through the client that its owner publishes, against what `load` gives."""

import base64
import dataclasses
import io
import json
import math

import cohere
import httpx
import numpy as np
import openai
import pytest
import soundfile
from released_bundles import KEPT

import onnxpress
from onnxpress.data.built_in import built_in_samples
from onnxpress.runtime.sample import Kind

TEXTS, QUERY = ["the good film", "bad", "a film, the good and the bad"], "good film?"
PHOTO, SOUND = KEPT / "format-2/images/reference/0.png", built_in_samples(Kind.AUDIO).samples[0].audio


def loaded(name):
    return onnxpress.load(KEPT / "format-2" / name)


def as_wav(recording):
    soundfile.write(file := io.BytesIO(), recording["array"], recording["sampling_rate"], "FLOAT", format="WAV")
    return file.getvalue()


def client(url):
    return openai.OpenAI(base_url=f"{url}v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("keywords", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(served, keywords):
    answer = client(served("embedder")).embeddings.create(input=TEXTS, model="any", **keywords)
    np.testing.assert_allclose([item.embedding for item in answer.data], loaded("embedder").embed(TEXTS), atol=1e-6)
    assert ([item.index for item in answer.data], answer.model) == ([0, 1, 2], "any")
    assert answer.usage.total_tokens == answer.usage.prompt_tokens >= 18


def test_fewer_dimensions_point_the_same_way(served):
    whole = loaded("embedder").embed("bad")[0]
    short = np.array(
        client(served("embedder")).embeddings.create(input="bad", model="", dimensions=5).data[0].embedding
    )
    np.testing.assert_allclose(short / np.linalg.norm(short), whole[:5] / np.linalg.norm(whole[:5]), atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "mentions"),
    [({"input": [[1, 2]]}, "token ids"), ({"input": []}, "texts"), ({"input": "a", "dimensions": 9999}, "at most")],
)
def test_bad_embedding_requests(served, keywords, mentions):
    with pytest.raises(openai.BadRequestError, match=mentions):
        client(served("embedder")).embeddings.create(model="", **keywords)


def test_a_cut_text_is_marked(served):
    data = client(served("embedder")).embeddings.create(input=["a", "good " * 999], model="").data
    assert [item.truncated for item in data] == [False, True]


def ranked():
    return sorted(enumerate(item.score for item in loaded("ranker")(TEXTS, query=QUERY)), key=lambda pair: -pair[1])


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_rerank(served, kind):
    asked = kind(api_key="none", base_url=served("ranker").rstrip("/"))
    results = asked.rerank(model="any", query=QUERY, documents=TEXTS, top_n=2).results
    assert [(item.index, pytest.approx(item.relevance_score, abs=1e-5)) for item in results] == ranked()[:2]
    with pytest.raises(cohere.BadRequestError, match="top_n"):
        asked.rerank(model="any", query=QUERY, documents=TEXTS, top_n=0)


def test_coheres_documents_and_token_limit(served):
    url, documents = served("ranker").rstrip("/"), [{"title": text, "id": "7"} for text in TEXTS]
    keywords = {"query": QUERY, "documents": documents, "rank_fields": ["title"], "return_documents": True}
    best = cohere.Client(api_key="none", base_url=url).rerank(**keywords).results[0]
    assert (best.index, best.document.text) == (ranked()[0][0], TEXTS[best.index])
    second = cohere.ClientV2(api_key="none", base_url=url)
    cut = second.rerank(model="", query=QUERY, documents=["a b c"], max_tokens_per_doc=2).results[0]  # 2 bytes
    assert cut.relevance_score == pytest.approx(loaded("ranker")("a ", query=QUERY)[0].score)


def test_text_embeddings_inferences_rerank(served):
    def post(**fields):
        return httpx.post(f"{served('ranker')}rerank", json={"query": QUERY, "texts": TEXTS, **fields})

    assert post(return_text=True).json() == [
        {"index": index, "score": pytest.approx(score, abs=1e-5), "text": TEXTS[index]} for index, score in ranked()
    ]
    raw = [1 / (1 + math.exp(-item["score"])) for item in post(raw_scores=True).json()]
    assert raw == pytest.approx([score for _, score in ranked()], abs=1e-5)
    assert post(texts=["good " * 999], truncate=False).status_code == 413
    assert post(texts=None).json()["error_type"] == "Validation"


@pytest.mark.parametrize("name", ["transcriber", "speller"])
def test_transcriptions(served, name):
    expected, create = loaded(name)(SOUND)[0], client(served(name)).audio.transcriptions.create
    assert create(file=SOUND, model="whisper-1", language=None).text == expected.text.strip()
    assert create(file=SOUND, model="", response_format="text").strip() == expected.text.strip()
    verbose = create(file=SOUND, model="", response_format="verbose_json", timestamp_granularities=["segment"])
    assert [(s.text, s.start, s.end) for s in verbose.segments] == list(map(dataclasses.astuple, expected.segments))
    assert create(file=SOUND, model="", response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert create(file=SOUND, model="", response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.000 --> ")
    with pytest.raises(openai.BadRequestError):
        create(file=("a.wav", b"no sound"), model="")


def test_chat_whole_and_streamed(served):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}]
    expected = loaded("generator")(messages, max_new_tokens=9, temperature=0.9, seed=3)[0]
    keywords = {"messages": messages, "model": "", "max_completion_tokens": 9, "temperature": 0.9, "seed": 3}
    create = client(served("generator")).chat.completions.create
    whole = create(**keywords)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    *chunks, last, counts = create(**keywords, stream=True, stream_options={"include_usage": True})
    assert len(chunks) > 1 and "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (last.choices[0].finish_reason, counts.usage) == ("length", whole.usage)
    assert whole.usage.completion_tokens == 9
    for bad in ({"n": 2}, {"presence_penalty": 1}, {"messages": [{"role": "user", "content": "a" * 9999}]}):
        with pytest.raises(openai.BadRequestError):
            create(**keywords | bad, stream=True)


@pytest.mark.parametrize("name", sorted(path.stem for path in (KEPT / "format-2").glob("*.json")))
def test_predict_gives_what_load_does(served, name, monkeypatch):
    monkeypatch.chdir(KEPT / "format-2")
    call = json.loads((KEPT / f"format-2/{name}.json").read_bytes())["call"]
    call.pop("precision", None)
    inputs = [call["inputs"]] if isinstance(call["inputs"], str) else call["inputs"]
    expected = json.loads(json.dumps(list(map(dataclasses.asdict, onnxpress.run(name, **call)))))
    if name in ("transcriber", "speller"):
        inputs = [base64.b64encode(as_wav(item)).decode() for item in inputs]
    elif name in ("images", "zero-shot"):
        inputs = [base64.b64encode((KEPT / "format-2" / path).read_bytes()).decode() for path in inputs]
    labels = {"labels": call["labels"].split(",")} if isinstance(call.get("labels"), str) else {}
    assert httpx.post(f"{served(name)}predict", json=call | labels | {"inputs": inputs}).json() == {
        "predictions": expected
    }


@pytest.mark.parametrize("name", ["images", "transcriber", "arrays"])
def test_a_request_never_names_a_file(served, name, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((1, 64), np.float32))
    path = str({"images": PHOTO, "transcriber": SOUND}.get(name, tmp_path / "a.npz"))
    for inputs in (path, [path], {"path": path}, [{"path": path, "bytes": None}], [[path]], f"file://{path}"):
        assert httpx.post(f"{served(name)}predict", json={"inputs": inputs}).status_code == 400


def test_facts_and_metrics(served):
    url = served("ranker")
    assert httpx.get(f"{url}health").json() == {"status": "ok"}
    assert httpx.get(f"{url}info").json().items() >= {"task": "text-ranking", "passed": True}.items()
    wrong = httpx.post(f"{url}v1/embeddings", json={"input": "a"})
    assert wrong.status_code == 404 and "/v1/rerank" in wrong.json()["error"]["message"]
    assert 'onnxpress_requests_total{route="other",status="404"} 1.0' in httpx.get(f"{url}metrics").text
