"""Fetching the runtime, from a stand-in for the CDN and a stand-in for npm."""

import hashlib
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

from onnxpress import OnnxpressError
from onnxpress.web import runtime
from onnxpress.web.site import serve_site

CONTENT = b"export default 1"


@pytest.fixture(params=["cdn", "npm"])
def offered(request, tmp_path, monkeypatch):
    """What the source has for the one pinned file: `content`, or nothing if that is None."""
    state = SimpleNamespace(content=CONTENT)

    def npm(command, cwd, **options):
        assert command[1] == "pack" and command[-1] == "p@1"
        if state.content is None:
            return SimpleNamespace(returncode=1, stderr=b"npm error 404")
        (tmp_path / "a.js").write_bytes(state.content)
        with tarfile.open(cwd / "p-1.tgz", "w:gz") as archive:
            for name in ("../stray.js", "package/dist/a.js"):
                archive.add(tmp_path / "a.js", name)
        return SimpleNamespace(returncode=0)

    pinned = runtime.RuntimeFile("p@1", "a.js", hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setenv("ONNXPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(runtime, "FILES", {"a": pinned})
    monkeypatch.setattr(runtime.shutil, "which", lambda name: name if request.param == name else None)
    monkeypatch.setattr(subprocess, "run", npm)
    with serve_site(lambda name: state.content if name == "npm/p@1/dist/a.js" else None) as server:
        monkeypatch.setattr(runtime, "CDN", f"{server.url}npm")
        yield state


def cached(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_it_is_fetched_once_and_again_if_damaged(offered, tmp_path):
    path = runtime.cached_runtime()["a"]
    assert cached(tmp_path) == [path]
    path.write_bytes(b"damaged")
    assert runtime.cached_runtime()["a"].read_bytes() == CONTENT
    offered.content = None
    assert runtime.cached_runtime() == {"a": path}


@pytest.mark.parametrize(("content", "message"), [(b"other", "SHA-256 differs"), (None, "404")])
def test_a_wrong_or_missing_file_is_refused_and_not_kept(offered, tmp_path, content, message):
    offered.content = content
    with pytest.raises(OnnxpressError, match=message):
        runtime.cached_runtime()
    assert cached(tmp_path) == []
