"""Downloads that are cut off, interrupted or killed, from stand-ins on this machine."""

import errno
import hashlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import own_process
import pytest
from huggingface_hub import file_download
from own_process import PATIENCE, fetch, start, status
from stand_in_hub import Repo, StandInHub

from onnxpress import OnnxpressError
from onnxpress.web import runtime

FILES = {"config.json": b'{"model_type": "bert"}', "model.safetensors": bytes(range(256)) * 100}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = StandInHub()
    server.repos["me/m"] = Repo(files=dict(FILES))
    own_process.use_only_this_hub(monkeypatch, server.url, tmp_path)
    yield server
    server.stop()


def cut(hub, name):
    hub.cut_at = lambda path: 10 if name and path.endswith(name) else None


def is_fetched_whole(hub, cache):
    cut(hub, None)
    folder = fetch("me/m")
    return {path.name: path.read_bytes() for path in folder.iterdir()} == FILES and not any(cache.rglob("*.incomplete"))


@pytest.mark.parametrize("name", FILES)
def test_a_connection_that_is_cut(hub, tmp_path, name):
    cut(hub, name)
    with pytest.raises(OnnxpressError, match=r"Cannot download me/m.*Check the network"):
        fetch("me/m")
    assert is_fetched_whole(hub, tmp_path)


@pytest.mark.parametrize(("name", "expected"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_in_the_middle_of_the_weights(hub, tmp_path, name, expected):
    ended = threading.Event()

    def signal_and_stall():
        os.kill(process.pid, getattr(signal, name))
        ended.wait(PATIENCE)

    cut(hub, "model.safetensors")
    hub.before_hanging_up = signal_and_stall
    process = start(own_process.fetch_from, "me/m", hub.url, tmp_path)
    assert status(process) == expected
    ended.set()
    assert sum(method == "GET" and path.endswith("safetensors") for method, path in hub.requests) == 1
    assert any(tmp_path.rglob("*.incomplete")) == (name == "SIGKILL")
    assert is_fetched_whole(hub, tmp_path)


def test_a_partial_copy_of_another_program_is_kept(hub, tmp_path):
    theirs = tmp_path / "models--me--m/blobs/abc.123.incomplete"
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    fetch("me/m")
    assert theirs.exists()


def test_a_full_cache_is_not_blamed_on_the_network(hub, monkeypatch):
    def fill(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", fill)
    with pytest.raises(OnnxpressError, match="Free some disk space, or set HF_HUB_CACHE"):
        fetch("me/m")


@pytest.fixture
def cdn(hub, tmp_path, monkeypatch):
    hub.repos["me/m"].files["p/dist/a.js"] = content = b"export default 1" * 100
    monkeypatch.setenv("ONNXPRESS_CACHE", str(tmp_path))
    monkeypatch.setattr(runtime, "FILES", {"a": runtime.RuntimeFile("p", "a.js", hashlib.sha256(content).hexdigest())})
    monkeypatch.setattr(runtime, "CDN", f"{hub.url}/me/m/resolve/main")
    monkeypatch.setattr(runtime.shutil, "which", lambda name: None)
    return hub


def test_the_browsers_runtime_when_it_is_cut_off_and_after_a_kill(cdn, tmp_path):
    cut(cdn, "a.js")
    with pytest.raises(OnnxpressError, match="Check the network"):
        runtime.cached_runtime()
    assert not list(tmp_path.iterdir())
    cut(cdn, None)
    left = tmp_path / f"transformers.js-{runtime.TRANSFORMERS_JS_VERSION}/.fetching/half.tgz"
    left.parent.mkdir(parents=True)
    left.touch()
    path = runtime.cached_runtime()["a"]
    assert list(path.parent.iterdir()) == [path]


def test_runs_that_want_the_browsers_runtime_at_once_share_one_download(cdn):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda number: runtime.cached_runtime()["a"], range(4)))
    assert len(paths) == len(cdn.requests) == 1
