"""Pooling, overload, keys and stopping. Every server here is our own, on loopback."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fastapi
import httpx
import hypothesis
import pytest
import schemathesis
from released_bundles import KEPT

import onnxpress
from onnxpress.runtime.session import Session
from onnxpress.web.server import Server

EMBEDDER = KEPT / "format-2/embedder"


def embed(url, *texts, **keywords):
    return httpx.post(f"{url}predict", json={"inputs": texts}, timeout=60, **keywords)


def in_hand(url):
    lines = httpx.get(f"{url}metrics").text.splitlines()
    return int(float(next(line for line in lines if line.startswith("onnxpress_requests_in_hand")).split()[1]))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def held(monkeypatch):
    """The model waits until `go` is set, notes the rows of each call, and fails on a text of 13 tokens."""
    run, go, rows = Session.__call__, threading.Event(), []

    def waiting(session, feed):
        rows.append(len(feed["input_ids"]))
        assert go.wait(60)
        if 13 in feed["attention_mask"].sum(1):
            raise onnxpress.OnnxpressError("unlucky")
        return run(session, feed)

    monkeypatch.setattr(Session, "__call__", waiting)
    yield go, rows
    go.set()


def crowd(server, held, texts, expected_in_hand):
    """Send the first text, and the others while the model is busy with it."""
    go, rows = held
    with ThreadPoolExecutor(len(texts)) as clients:
        asked = [clients.submit(embed, server.url, texts[0])]
        until(lambda: rows)
        asked += [clients.submit(embed, server.url, text) for text in texts[1:]]
        until(lambda: in_hand(server.url) == expected_in_hand and sum(not f.done() for f in asked) == expected_in_hand)
        go.set()
        return [future.result() for future in asked]


@pytest.mark.parametrize(("batch_tokens", "calls"), [(2048, [1, 7]), (0, [1] * 8)])
def test_waiting_requests_share_a_batch_and_get_their_own_answers(held, batch_tokens, calls):
    texts = list("abcdefgh")
    with onnxpress.serve(EMBEDDER, port=0, batch_tokens=batch_tokens) as server:
        answers = crowd(server, held, texts, 8)
    assert held[1] == calls
    for text, answer in zip(texts, answers, strict=True):
        assert answer.json()["predictions"][0]["vector"] == pytest.approx(
            onnxpress.run(EMBEDDER, text)[0].vector, abs=1e-5
        )


def test_one_bad_input_fails_only_its_own_request(held):
    length = len(onnxpress.load(EMBEDDER)._opened.processor.tokenizer.tokenize("", None))
    with onnxpress.serve(EMBEDDER, port=0) as server:
        answers = crowd(server, held, ["a", "b", "c " * (13 - length), "d"], 4)
        assert embed(server.url, "a", ["no", "text"]).json()["error"]["message"].startswith("Input 1:")
    assert [answer.status_code for answer in answers] == [200, 200, 400, 200]


def test_a_full_queue_answers_429_and_loses_nothing(held):
    with onnxpress.serve(EMBEDDER, port=0, max_queue=3) as server:
        answers = crowd(server, held, list("abcdefgh"), 3)
        assert embed(server.url, "a").status_code == 200
    assert sorted(answer.status_code for answer in answers) == [200] * 3 + [429] * 5
    assert all(answer.headers["Retry-After"] for answer in answers if answer.status_code == 429)


def test_large_requests_answer_413():
    with onnxpress.serve(EMBEDDER, port=0, max_body="1kB", max_inputs=2) as server:
        unannounced = httpx.post(f"{server.url}predict", content=iter([b" " * 600] * 2))
        answers = [embed(server.url, "a" * 1000), unannounced, embed(server.url, *"abc"), embed(server.url, *"ab")]
    assert [answer.status_code for answer in answers] == [413, 413, 413, 200]


def test_beyond_loopback_it_needs_a_key_or_a_waiver(monkeypatch):
    monkeypatch.delenv("ONNXPRESS_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", "", "example.invalid"):  # each is refused before any socket is opened
        with pytest.raises(onnxpress.OnnxpressError, match="--no-api-key"):
            onnxpress.serve(EMBEDDER, host=host, port=0)
    with pytest.raises(onnxpress.OnnxpressError, match="empty"):
        onnxpress.serve(EMBEDDER, api_key="", port=0)
    with onnxpress.serve(EMBEDDER, port=0) as server:
        assert embed(server.url, "a", headers={"Host": "rebound.example"}).status_code == 403


def test_a_key_guards_all_but_health_and_the_docs(monkeypatch):
    monkeypatch.setenv("ONNXPRESS_API_KEY", "secret")
    with onnxpress.serve(EMBEDDER, port=0) as server:
        given = {"": 401, "Bearer wrong": 401, "Basic secret": 401, "Bearer secret": 200}
        assert {key: embed(server.url, "a", headers={"Authorization": key}).status_code for key in given} == given
        paths = {"health": 200, "openapi.json": 200, "info": 401, "metrics": 401, "health/../info": 401}
        assert {path: httpx.get(server.url + path).status_code for path in paths} == paths


def test_the_app_can_be_mounted():
    own = fastapi.FastAPI()
    own.mount("/model", onnxpress.asgi_app(EMBEDDER, api_key="k"))
    with Server(own) as server:
        assert httpx.get(f"{server.url}model/health").status_code == 200
        assert embed(f"{server.url}model/", "a").status_code == 401
        assert embed(f"{server.url}model/", "a", headers={"Authorization": "Bearer k"}).status_code == 200


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_finishes_the_requests_in_hand_and_no_input_is_logged():
    words = [sys.executable, "-m", "onnxpress", "serve", EMBEDDER, "--port", "0", "--json", "--threads", "1"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        url, rest = json.loads(process.stdout.readline())["url"], threading.Event()

        def slow_body():
            yield b'{"inputs": "private '
            rest.wait(30)
            yield b'words"}'

        assert httpx.post(f"{url}predict?private", json={"inputs": {"private": 1}}).status_code == 400
        with ThreadPoolExecutor(1) as client:
            asked = client.submit(
                httpx.post, f"{url}predict", content=slow_body(), headers={"Content-Type": "application/json"}
            )
            until(lambda: in_hand(url) == 1)
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            rest.set()
            assert asked.result().json()["predictions"][0]["vector"]
        assert "private" not in "".join(process.communicate(timeout=60))
    assert process.returncode == 0


@pytest.mark.parametrize("name", ["embedder", "ranker", "transcriber", "generator", "zero-shot", "arrays", "tagger"])
def test_schemathesis_finds_no_500(served, name):
    schema = schemathesis.openapi.from_url(f"{served(name)}openapi.json")
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @hypothesis.settings(
            max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(hypothesis.strategies.one_of(modes))
        def answers(case):
            assert case.call().status_code < 500

        if operation.method.upper() == "POST":
            answers()
