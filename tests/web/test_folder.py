"""What needs no browser: the folder's settings, and refusals."""

import json
import sys

import pytest
from tiny_models import random_chain

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.precisions import find_precision
from onnxpress.web import memory
from onnxpress.web.chromium import find_chromium
from onnxpress.web.engines import default_precision
from onnxpress.web.runtime import FILES


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    root = tmp_path_factory.mktemp("arrays")
    options = {"precision": "fp16,int8", "target": "web", "min_agreement": 0, "calibration": False}
    result = onnxpress.build(random_chain(root / "m.onnx"), root / "out", **options)
    assert any("no pipeline for the task tensors" in note for note in result.notes)
    return result.bundle


def test_each_device_gets_a_file_that_exists_and_the_page_the_pinned_runtime(bundle):
    settings = json.loads((bundle / "config.json").read_text())["transformers.js_config"]
    assert settings == {"dtype": "q8", "device_config": {"webgpu": {"dtype": "fp16"}}, "use_external_data_format": {}}
    assert json.loads((bundle / "demo/runtime.json").read_text())["wasm"] == FILES["wasm"].url


@pytest.mark.parametrize(
    ("precisions", "on_wasm", "on_webgpu"),
    [
        ("int8", "int8", "int8"),
        ("int8,fp32", "int8", "fp32"),
        ("int4-fp16,fp32,int4", "fp32", "int4-fp16"),
        ("int8-weights,fp16,int4", "int4", "fp16"),
        ("int8-weights", None, None),
    ],
)
def test_the_default_file(precisions, on_wasm, on_webgpu):
    verdicts = dict.fromkeys(precisions.split(","), True)
    assert [default_precision(verdicts, device) for device in ("wasm", "webgpu")] == [on_wasm, on_webgpu]


def test_a_model_too_large_for_wasm_is_told_before_any_work(tmp_path, monkeypatch):
    source, stages = random_chain(tmp_path / "m.onnx"), []
    monkeypatch.setattr(memory, "WASM_WEIGHT_BYTES", 1000)
    with pytest.raises(OnnxpressError, match=r"In int8 .* 4 GiB .* --precision int4-fp16"):
        onnxpress.build(source, tmp_path / "out", target="web", progress=lambda stage, done: stages.append(stage))
    assert stages == ["Step 1 of 6: Loading the model"]
    result = onnxpress.build(source, tmp_path / "out", target="web", precision="fp16")
    assert any(note.startswith("fp16 will not load on wasm") for note in result.notes)


def test_a_model_that_fits_in_int8_is_not_refused():
    memory.refuse_too_large(7 * 10**9, [find_precision("int8")], any_will_do=False)
    with pytest.raises(OnnxpressError, match="--precision int8, or"):
        memory.refuse_too_large(7 * 10**9, [find_precision("fp32")], any_will_do=False)


def test_a_bundle_that_was_never_run_is_not_said_to_pass(tmp_path):
    onnxpress.build(random_chain(tmp_path / "m.onnx"), tmp_path / "out", target="web", verify=False)
    verified = onnxpress.verify(tmp_path / "out")
    assert verified.passed is None and [check.passed for check in verified.checks] == [True, None, None]


def test_misuse_is_refused(bundle, tmp_path):
    source = random_chain(tmp_path / "m.onnx")
    with pytest.raises(OnnxpressError, match="Add --target web"):
        onnxpress.build(source, tmp_path / "out", vendor_runtime=True)
    with pytest.raises(OnnxpressError, match="not a bundle"):
        onnxpress.serve(tmp_path)
    with pytest.raises(OnnxpressError, match="--port must be"):
        onnxpress.serve(bundle, port=70000)
    with pytest.raises(OnnxpressError, match="the bundle alone"):
        onnxpress.verify(source, bundle, browser=True)


def test_a_missing_browser_is_named(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXPRESS_CHROMIUM", str(tmp_path / "none"))
    with pytest.raises(OnnxpressError, match="not a program"):
        find_chromium()
    monkeypatch.setitem(sys.modules, "playwright.sync_api", None)
    with pytest.raises(OnnxpressError, match="pip install playwright"):
        onnxpress.verify(bundle, browser=True)


def test_the_default_is_a_file_that_did_best_in_its_checks():
    assert default_precision({"int8": None, "fp32": True, "int4": False}, "wasm") == "fp32"
    assert default_precision({"int8": False, "fp32": None, "int8-weights": True}, "wasm") == "fp32"
    assert default_precision({"int8": True, "int4": False}, "webgpu") == "int8"
