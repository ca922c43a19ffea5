"""No request holds up the others, or takes more than its share. Every server here is our own, on loopback."""

import base64
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import soundfile
from PIL import Image
from released_bundles import KEPT

import onnxpress
from onnxpress.runtime.session import Session

JSON = {"Content-Type": "application/json"}
ROUTES = [
    ("embedder", "predict", {"inputs": ["TEXT"]}),
    ("embedder", "v1/embeddings", {"input": "TEXT"}),
    ("ranker", "v2/rerank", {"query": "TEXT", "documents": ["TEXT"], "return_documents": True}),
    ("tagger", "predict", {"inputs": ["good TEXT film"]}),
    ("generator", "v1/chat/completions", {"messages": [{"role": "user", "content": "TEXT"}], "max_tokens": 2}),
]


@pytest.fixture
def calls(monkeypatch):
    """Each call of the model takes 20 ms more, and releases this semaphore."""
    run, made = Session.__call__, threading.Semaphore(0)

    def slow(session, feed):
        made.release()
        time.sleep(0.02)
        return run(session, feed)

    monkeypatch.setattr(Session, "__call__", slow)
    return made


def long_document(url, timeout):
    return httpx.post(f"{url}predict", json={"inputs": ["the good film " * 20_000]}, timeout=timeout)


def test_work_stops_when_its_client_has_gone(calls):
    with onnxpress.serve(KEPT / "format-2/tagger", port=0) as server:
        with pytest.raises(httpx.ReadTimeout):
            long_document(server.url, 1)
        count = 0
        while calls.acquire(timeout=2):
            count += 1
        while_read = count
        long_document(server.url, 300)
        while calls.acquire(blocking=False):
            count += 1
        assert while_read < count - while_read


def test_a_short_request_overtakes_a_long_document(calls):
    with onnxpress.serve(KEPT / "format-2/tagger", port=0) as server, ThreadPoolExecutor(1) as client:
        long = client.submit(long_document, server.url, 300)
        assert calls.acquire(timeout=60)
        assert httpx.post(f"{server.url}predict", json={"inputs": ["good"]}, timeout=60).status_code == 200
        assert not long.done()
        assert long.result().status_code == 200


@pytest.mark.parametrize(("bundle", "route", "body"), ROUTES)
def test_a_field_that_is_not_followed_is_refused_by_its_name(served, bundle, route, body):
    answer = httpx.post(served(bundle) + route, json={**body, "sharpness": 2})
    assert answer.status_code == 400 and "sharpness" in answer.text
    assert httpx.post(served(bundle) + route, json=body).status_code == 200


@pytest.mark.parametrize(("bundle", "route", "body"), ROUTES)
def test_half_an_emoji_is_no_fault_of_the_server(served, bundle, route, body):
    content = httpx.Request("POST", "/", json=body).content.replace(b"TEXT", rb"a \ud83d")
    assert httpx.post(served(bundle) + route, content=content, headers=JSON).status_code in (200, 400)


def test_an_error_names_the_field_and_not_the_flag(served):
    answer = httpx.post(f"{served('embedder')}predict", json={"inputs": ["a"], "prompt_name": "none such"})
    assert answer.status_code == 400 and "--" not in answer.text


def test_a_small_body_may_not_stand_for_gigabytes(served):
    Image.new("1", (9000, 9000)).save(picture := io.BytesIO(), "PNG")
    soundfile.write(sound := io.BytesIO(), np.zeros(8000 * 1200, np.int16), 8000, format="FLAC")
    for bundle, file, cause in (("images", picture, "pixels"), ("transcriber", sound, "seconds")):
        inputs = [base64.b64encode(file.getvalue()).decode()] * 20
        answer = httpx.post(f"{served(bundle)}predict", json={"inputs": inputs}, timeout=60)
        assert answer.status_code == 413 and cause in answer.text
    answer = httpx.post(f"{served('embedder')}predict", json={"inputs": [[]] * 10**6})
    assert answer.status_code == 413 and "JSON items" in answer.text


@pytest.mark.parametrize("bundle", sorted(path.name for path in (KEPT / "format-2").iterdir() if path.is_dir()))
def test_each_example_of_the_docs_page_works(served, bundle):
    url, sent = served(bundle), 0
    for path, methods in httpx.get(f"{url}openapi.json").json()["paths"].items():
        if content := methods.get("post", {}).get("requestBody", {}).get("content", {}).get("application/json"):
            answer, sent = httpx.post(url + path[1:], json=content["example"], timeout=60), sent + 1
            assert answer.status_code == 200, answer.text
    assert sent
