import http.client
import urllib.parse

import pytest

from onnxpress import OnnxpressError
from onnxpress.web.server import Server
from onnxpress.web.site import file_inside, serve_site


@pytest.fixture
def server(tmp_path):
    site = tmp_path / "site"
    for name in ("secret", "site-old/secret", "site/.env", "site/.git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("secret")
    (site / "sub").mkdir()
    for name in ("index.html", "a b.mjs", "sub/x.wasm", "m.onnx_data"):
        (site / name).write_text(name)
    for name, target in {"out": "../secret", "up": "..", "env": ".env", "loop": "loop", "in.js": "a b.mjs"}.items():
        (site / name).symlink_to(target)
    with serve_site(lambda name: file_inside(site, name)) as server:
        yield server


def ask(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response, response.read().decode()


@pytest.mark.parametrize(
    ("path", "content", "type"),
    [
        ("/?x=1", "index.html", "text/html"),
        ("/a%20b.mjs", "a b.mjs", "text/javascript"),
        ("/in.js", "a b.mjs", "text/javascript"),
        ("/sub/x.wasm", "sub/x.wasm", "application/wasm"),
        ("/m.onnx_data", "m.onnx_data", "application/octet-stream"),
    ],
)
def test_a_file_comes_with_its_type_and_the_headers_for_threads(server, path, content, type):
    response, body = ask(server, path)
    assert (body, response.headers.get_content_type()) == (content, type)
    assert response.headers["Cross-Origin-Opener-Policy"] == "same-origin"
    assert response.headers["Cross-Origin-Embedder-Policy"] == "require-corp"
    assert ask(server, path, "HEAD")[0].headers["Content-Length"] == str(len(content))


def test_nothing_hidden_or_outside_the_folder_is_served(server, tmp_path):
    climbing = ["/../secret", "/%2e%2e/secret", "/sub/..%2f..%2fsecret", "/..\\secret", "/../site-old/secret"]
    absolute = [f"/{tmp_path}/secret", f"/%2f{tmp_path}/secret"]
    hidden = ["/.env", "/%2eenv", "/.git/config"]
    linked = ["/out", "/up/secret", "/up/site-old/secret", "/env", "/loop"]
    no_file = ["/sub", "/sub/", "/a%00", "/%ff", "/" + "n" * 5000]
    statuses = {path: ask(server, path)[0].status for path in (*climbing, *absolute, *hidden, *linked, *no_file)}
    assert statuses == dict.fromkeys(statuses, 404)


def test_only_this_machines_names_and_only_reading(server):
    assert server.url.startswith("http://127.0.0.1:")
    hosts = {"localhost:8000": 200, "site.example": 403, "localhost.site.example:80": 403, "": 403}
    assert {host: ask(server, "/", Host=host)[0].status for host in hosts} == hosts
    assert ask(server, "/index.html", "PUT")[0].status == 405


def test_a_port_in_use_is_refused(server):
    with pytest.raises(OnnxpressError, match="Choose another --port"):
        Server(None, port=urllib.parse.urlsplit(server.url).port)
