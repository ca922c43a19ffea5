"""Bad input ends in one clear line and status 2, and loses nothing."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from tiny_models import command, random_chain, save_bert, snapshot


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("classifier"), "BertForSequenceClassification")


def refused(capsys, tmp_path, model, *flags):
    done = command(capsys, "build", model, "-o", tmp_path / "new" / "out", *flags)
    assert (done.status, done.out) == (2, "")
    assert not (tmp_path / "new").exists()
    return done.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "mentions"),
    [
        (["--task", "translation"], "text-classification"),
        (["--task", "tensors"], "ONNX files"),
        (["--labels", "a,b,c"], "2 classes"),
        (["--labels", "a,a"], "twice"),
        (["--precision", "int3"], "int8-weights"),
        (["--precision", "auto,int8"], "picks one"),
        (["--target", "toaster"], "portable"),
        (["--opset", "17"], "18 to 23"),
        (["--opset", "18", "--precision", "int4", "--target", "portable"], "opset 21"),
        (["--pooling", "cls"], "no embedding"),
        (["--pooling", "sum"], "pooler"),
        (["--revision", "main"], "folder"),
        (["--min-agreement", "99"], "between 0 and 1"),
        (["--max-size", "big"], "300MB"),
        (["--block-size", "64"], "int4"),
        (["--samples", "0"], "--samples"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--column", "review"], "ROLE=NAME"),
        (["--column", "text=review"], "--data"),
        (["--plan", "absent"], "not a bundle"),
        (["--task", "question-answering"], "would be random"),
    ],
)
def test_options(capsys, tmp_path, classifier, flags, mentions):
    assert mentions in refused(capsys, tmp_path, classifier, *flags)


def rewrite_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


DAMAGE = {
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "Cannot read": lambda folder: (folder / "config.json").write_text("{"),
    "no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "--allow-pickle": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "is damaged": lambda folder: os.truncate(folder / "model.safetensors", 100),
    "cannot load": lambda folder: os.truncate(folder / "model.safetensors", 20_000),
    "not supported": lambda folder: rewrite_config(folder, architectures=["BertForMultipleChoice"]),
    "--trust-remote-code": lambda folder: rewrite_config(
        folder, model_type="novel", auto_map={"AutoConfig": "own.Config"}
    ),
}


@pytest.mark.parametrize("mentions", DAMAGE)
def test_damaged_checkpoints(capsys, tmp_path, classifier, mentions):
    folder = shutil.copytree(classifier, tmp_path / "model")
    DAMAGE[mentions](folder)
    before = snapshot(folder)
    assert mentions in refused(capsys, tmp_path, folder)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("status", "code", "mentions"),
    [
        (404, "RepoNotFound", "no model on the Hub"),
        (403, "GatedRepo", "is gated"),
        (404, "RevisionNotFound", "no revision"),
        (None, "", "network"),
    ],
)
def test_the_hub_refuses_or_is_out_of_reach(tmp_path, status, code, mentions):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        if status is None:
            server.server_close()
        else:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        words = [sys.executable, "-m", "onnxpress", "build", "someone/something", "-o", tmp_path / "out"]
        done = subprocess.run(words, env=os.environ | settings, capture_output=True, text=True, timeout=120)
        if status is not None:
            server.shutdown()
    assert done.returncode == 2
    assert mentions in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("verb", ["run", "verify", "inspect", "bench"])
def test_a_folder_that_is_no_bundle(capsys, tmp_path, verb):
    done = command(capsys, verb, tmp_path, *["text"] * (verb == "run"))
    assert done.status == 2
    assert str(tmp_path) in done.err


def test_the_model_inside_the_output_folder(capsys, tmp_path):
    done = command(capsys, "build", random_chain(tmp_path / "model.onnx"), "-o", tmp_path)
    assert done.status == 2
    assert list(tmp_path.iterdir()) == [tmp_path / "model.onnx"]


def test_control_characters_never_reach_the_terminal(capsys, tmp_path):
    done = command(capsys, "inspect", tmp_path / "\x1b]0;title\x07[red].onnx")
    assert "\\x1b]0;title\\x07[red].onnx" in done.err
