"""Run by scripts/test-light, in an environment that has onnxpress-runtime and nothing else."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from released_bundles import KEPT, assert_answers_as_it_did, each_bundle

import onnxpress

CLASSIFIER = KEPT / "format-1/classifier"


def command(*words, given=""):
    return subprocess.run(
        [Path(sys.executable).with_name("onnxpress"), *words], input=given, capture_output=True, text=True
    )


def test_it_is_the_light_install():
    assert not any(map(importlib.util.find_spec, ("torch", "transformers", "onnx", "onnx_ir")))
    assert importlib.metadata.packages_distributions()["onnxpress"] == ["onnxpress-runtime"]
    assert importlib.metadata.version("onnxpress-runtime") == onnxpress.__version__


@each_bundle
def test_every_released_bundle_answers_as_it_did_and_verifies(kept):
    assert_answers_as_it_did(kept)
    assert all(check.passed for check in onnxpress.verify(kept).checks)


def test_the_fused_engine_works_with_its_extra_and_names_that_otherwise():
    model = onnxpress.load(CLASSIFIER.parents[1] / "format-3/embedder")
    if importlib.util.find_spec("llvmlite") is None:
        assert model.engine == "onnxruntime" and "`fast`" in model.engine_reason
    else:
        assert model.engine == "fused" or "processor" in model.engine_reason or "Arm" in model.engine_reason


def test_the_commands_run_and_verify():
    assert len(json.loads(command("run", CLASSIFIER, "-", "--json", given="good\nbad\n").stdout)) == 2
    assert "Passed." in command("verify", CLASSIFIER).stdout
    assert "build" in command("--help").stdout


def test_a_data_file_is_answered_in_bulk(tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n7,good\n8,bad\n")
    assert command("run", CLASSIFIER, "--data", tmp_path / "in.csv", "-o", tmp_path / "out.jsonl").returncode == 0
    assert [json.loads(line)["id"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == ["7", "8"]


def test_serving_works_with_its_extra_and_names_that_otherwise():
    if importlib.util.find_spec("fastapi") is None:
        done = command("serve", CLASSIFIER)
        assert done.returncode == 2 and "./runtime[serve]" in done.stderr
        return
    with onnxpress.serve(CLASSIFIER, port=0) as server:
        request = urllib.request.Request(
            f"{server.url}predict", b'{"inputs": "good"}', {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            best = json.load(response)["predictions"][0]["labels"][0]
    assert best == vars(onnxpress.run(CLASSIFIER, "good")[0].labels[0])


@pytest.mark.parametrize(
    "words",
    [
        ["build", "owner/name", "-o", "out"],
        ["quantize", "a.onnx", "b.onnx"],
        ["optimize", "a.onnx", "b.onnx"],
        ["inspect", CLASSIFIER],
        ["bench", CLASSIFIER],
        ["verify", CLASSIFIER, CLASSIFIER],
        ["verify", CLASSIFIER, "--browser"],
    ],
    ids=lambda words: " ".join(map(str, words[:1] + words[2:3]))[:16],
)
def test_a_command_that_needs_more_says_what_to_install(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command(*words)
    assert done.returncode == 2 and "pip install ." in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())
