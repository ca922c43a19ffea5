"""The demo page when downloads go wrong."""

import re
import threading

import pytest
from demo_visits import Host, status
from starlette.responses import StreamingResponse

from onnxpress.web import site
from onnxpress.web.runtime import FILES
from onnxpress.web.site import serve_site

pytestmark = pytest.mark.usefixtures("browser_at_hand")

MODEL = "model.onnx"


def test_each_missing_file_is_named_and_trying_again_goes_on(page, ranker):
    names = ["model.json", "worker.js", "runtime.json", FILES["transformers"].name, "config.json", "tokenizer.json"]
    names += ["tokenizer_config.json", MODEL, FILES["mjs"].name, FILES["wasm"].name]
    host = Host(ranker)
    with serve_site(host) as server:
        for name in names:
            host.instead = {name: None}
            page.goto(server.url) if name == names[0] else page.get_by_role("button", name="Try again").click()
            page.locator("#status.error", has_text=f"Could not download {name}:").wait_for()
        host.instead = {}
        page.get_by_role("button", name="Try again").click()
        page.locator(".bars").wait_for()
        assert not page.is_visible("#retry")


@pytest.mark.parametrize(("stalls", "reason"), [(False, "the connection broke"), (True, "nothing came for 3 seconds")])
def test_a_download_that_stops_halfway_is_named(page, ranker, monkeypatch, stalls, reason):
    host, over, whole = Host(ranker), threading.Event(), site.FileResponse
    script = (ranker / "demo/downloads.js").read_text(encoding="utf-8")

    def a_part(path):
        yield path.read_bytes()[:1000]
        over.wait(180 if stalls else 0.5)
        raise ConnectionError

    def respond(path, status, headers, kind):
        if over.is_set() or path.name != MODEL:
            return whole(path, status, headers, kind)
        return StreamingResponse(a_part(path), status, {**headers, "Content-Length": str(path.stat().st_size)}, kind)

    monkeypatch.setattr(site, "FileResponse", respond)
    if stalls:
        host.instead["downloads.js"] = script.replace("STALL_SECONDS = 30", "STALL_SECONDS = 3").encode()
    with serve_site(host) as server:
        page.goto(server.url)
        # On a busy machine, another file may take longer than this short patience.
        while MODEL not in (said := status(page)) and "nothing came" in said:
            page.get_by_role("button", name="Try again").click()
        over.set()
        assert said == f"Could not download {MODEL}: {reason}."
        assert page.is_visible("#retry") and not page.is_visible("#progress")


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        (MODEL, lambda content: content[:-100], "it is cut short"),
        (MODEL, lambda content: content[:-100] + bytes(100), "it is damaged"),
        ("tokenizer.json", lambda content: content[:-100], "it is (damaged or )?cut short"),
    ],
)
def test_a_spoiled_file_is_named(page, ranker, name, spoil, reason):
    host = Host(ranker)
    host.instead[name] = spoil(next(ranker.rglob(name)).read_bytes())
    with serve_site(host) as server:
        page.goto(server.url)
        assert re.match(f"Could not download {name}: {reason}", status(page))
