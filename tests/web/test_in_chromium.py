"""Web bundles in real Chromium: their demo pages, and `verify --browser`."""

import contextlib
import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from tiny_models import command, random_chain, save_bert, save_decoder, save_vit

import onnxpress
from onnxpress import OnnxpressError, targets
from onnxpress.pipeline.building import options as build_options
from onnxpress.runtime.manifest import hash_files, read_manifest, write_manifest
from onnxpress.runtime.session import Session
from onnxpress.web.chromium import launched_chromium
from onnxpress.web.harness import Harness, open_harness
from onnxpress.web.session import BrowserLoadError, BrowserSession
from onnxpress.web.site import file_inside, serve_site

pytestmark = pytest.mark.usefixtures("browser_at_hand")

HOSTILE = '<img src=x onerror="document.title=1"><b>bold</b>'
PHOTOS = Path(onnxpress.__file__).parent / "data/packaged/photos"
QUICK = {"target": "web", "calibration": False, "min_agreement": 0, "samples": 16}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """In several chunks, with the runtime inside it."""
    root = tmp_path_factory.mktemp("classifier")
    source = save_bert(root / "model", "BertForSequenceClassification")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            build_options, "find_target", lambda name: dataclasses.replace(targets.WEB, max_file_bytes=40_000)
        )
        return onnxpress.build(source, root / "out", labels=[HOSTILE, "plain"], vendor_runtime=True, **QUICK).bundle


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedder")
    model = save_bert(root / "model", max_position_embeddings=72)  # tokenizers are compared only on texts that fit
    return onnxpress.build(model, root / "out", pooling="cls", precision="int4", **QUICK).bundle


@contextlib.contextmanager
def visit(server, path=""):
    """The page, once its model is ready. It may ask for nothing that is missing, and nothing of anyone else."""
    with server, launched_chromium() as browser:
        page, asked, faults = browser.new_page(), [], []
        page.set_default_timeout(180_000)
        page.context.on("request", lambda request: asked.append(request.url))
        page.on("response", lambda response: response.ok or faults.append(response.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(server.url + path)
        page.locator("#status:has-text('Ready'), #status.error").wait_for()
        assert page.inner_text("#status").startswith("Ready")
        yield page
    assert any(url.endswith(".wasm") for url in asked)
    assert [url for url in asked if not url.startswith((server.url + path, f"blob:{server.url}", "data:"))] == []
    assert not faults


def bars(page):
    page.wait_for_function("document.querySelector('.bars') && /s$/.test(timing.textContent)")
    labels, figures = (page.locator(f".bars .{name}").all_inner_texts() for name in ("label", "score"))
    return {label: float(figure.rstrip("%")) for label, figure in zip(labels, figures, strict=True)}


def percentages(prediction):
    return {label.label: 100 * label.score for label in prediction.labels}


def test_a_classifier_in_chunks_runs_from_a_sub_path_and_its_labels_stay_text(classifier):
    assert (classifier / "onnx/model_quantized.onnx_data_1").is_file()
    server = serve_site(lambda name: file_inside(classifier, name.removeprefix("some/my site/")))
    with visit(server, "some/my%20site/") as page:
        (expected,) = onnxpress.run(classifier, [page.input_value("textarea")])
        assert bars(page) == pytest.approx(percentages(expected), abs=0.5)
        assert HOSTILE in bars(page)
        assert (page.locator("#result img, #result b").count(), page.title()) == (0, "local model")
        page.fill("textarea", "bad " * 100)
        page.get_by_text("Only the first 48 tokens").wait_for()
        assert bars(page) == pytest.approx(percentages(onnxpress.run(classifier, ["bad " * 100])[0]), abs=0.5)


def test_an_embedder_is_served_with_threads_and_uses_its_own_pooling(embedder):
    with visit(onnxpress.serve(embedder, port=0)) as page:
        assert page.evaluate("crossOriginIsolated")
        shown = bars(page)
        texts = [page.locator("textarea").first.input_value(), *shown]
    vectors = np.array([prediction.vector for prediction in onnxpress.run(embedder, texts)])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert list(shown.values()) == pytest.approx(vectors[1:] @ vectors[0], abs=0.003)
    assert list(shown.values()) == sorted(shown.values(), reverse=True)


def test_an_image_model_takes_a_file_and_refuses_what_is_no_image(tmp_path):
    source = save_vit(tmp_path / "model", "ViTForImageClassification", num_labels=3)
    result = onnxpress.build(source, tmp_path / "out", precision="int8-weights", **QUICK)
    assert any('model_file_name: "model_w8"' in note for note in result.notes)
    image = tmp_path / "small.png"
    Image.open(PHOTOS / "cat.jpg").resize((32, 32)).save(image)  # so that no resizing can differ
    with visit(onnxpress.serve(result.bundle, port=0)) as page:
        page.set_input_files("input[type=file]", result.bundle / "config.json")
        assert "config.json is not an image" in page.inner_text("#result .error")
        page.set_input_files("input[type=file]", image)
        assert bars(page) == pytest.approx(percentages(onnxpress.run(result.bundle, [image])[0]), abs=1)


def test_a_decoder_generates_pythons_text(tmp_path):
    source = save_decoder(tmp_path / "model", num_hidden_layers=1, tie_word_embeddings=False)
    bundle = onnxpress.build(source, tmp_path / "out", target="web", precision="fp32", verify=False).bundle
    with visit(onnxpress.serve(bundle, port=0)) as page:
        page.get_by_role("button", name="Run").click()
        page.get_by_text("a second.").wait_for()
        shown, prompt = page.text_content("#result"), page.input_value("textarea")
    (expected,) = onnxpress.run(bundle, prompt, chat=True, max_new_tokens=128)
    letters, expected_letters = (re.sub("[^A-Za-z]", "", text) for text in (shown, expected.text))
    assert len(expected_letters) > 5 and letters.startswith(expected_letters)


def test_entities_and_answers_are_found_in_the_visitors_own_text(classifier):
    text = "Zoë O'Neil 😀 flew to 北京 and Sankt Pölten"
    pieces = ["", "zoe", "o", "'", "ne", "##il", "", "flew", "to", "北", "京", "and", "sankt", "pol", "##ten", ""]
    tags = ["O", "B-P", "I-P", "I-P", "I-P", "O", "O", "O", "O", "B-L", "I-L", "O", "B-L", "B-L", "B-P", "O"]
    script = """async ([text, pieces, tags]) => {
        const { bestAnswer, entities, locate } = await import("/demo/spans.js");
        const places = locate(text, pieces), at = (wanted) => pieces.map((_, index) => Number(index === wanted));
        const starts = [...pieces.keys()].filter((index) => !pieces[index].startsWith("##"));
        const spans = entities(places, tags.map((label) => ({ label, share: 1 })), starts);
        return [...spans, bestAnswer(places, 30, at(12), at(14))].map((span) => text.slice(span.start, span.end));
    }"""
    with onnxpress.serve(classifier, port=0) as server, launched_chromium() as browser:
        page = browser.new_page()
        page.goto(f"{server.url}config.json")
        found = page.evaluate(script, [text, pieces, tags])
    assert found == ["Zoë O'Neil", "北京", "Sankt", "Pölten", "Sankt Pölten"]


def test_verify_runs_each_engine_and_transformers_js(embedder, capsys):
    done = command(capsys, "verify", embedder, "--browser", "--json")
    result = json.loads(done.out)
    assert done.status == 0
    assert [check["passed"] for check in result["checks"] if "Transformers.js" in check["name"]] == [True, True]
    assert [check["passed"] for check in result["checks"] if "demo page" in check["name"]] == [True]
    wasm, webgpu = result["browser"]
    assert (wasm["device"], wasm["passed"], webgpu["device"]) == ("wasm", True, "webgpu")
    assert webgpu["passed"] or webgpu["note"] == "Chromium found no WebGPU adapter"
    assert wasm["db"] == pytest.approx(read_manifest(embedder).models["int4"].reference_db, abs=2)
    assert wasm["load_ms"] > wasm["latency_ms"] > 0


def test_verify_fails_a_page_that_cuts_long_texts_differently(classifier, tmp_path, monkeypatch):
    script = shutil.copytree(classifier, tmp_path / "out") / "demo/tokens.js"
    script.write_bytes(script.read_bytes().replace(b"part.slice(0, kept[at])", b"part.slice(-kept[at])"))
    monkeypatch.setattr(Harness, "adapter", lambda self: None)
    checks = onnxpress.verify(tmp_path / "out", browser=True).checks
    (note,) = [check.note for check in checks if "demo page" in check.name and check.passed is None]
    assert "code that comes with a bundle is not run" in note
    monkeypatch.setattr("onnxpress.web.page_tokens.PAGES", tmp_path / "out")  # as if the fault were in our own script
    result = onnxpress.verify(tmp_path / "out", browser=True)
    (failed,) = [check for check in result.checks if check.passed is False]
    assert not result.passed and "demo page" in failed.name
    assert "a long text" in failed.note and "a short text" not in failed.note


def test_a_released_bundle_is_served_and_verified_with_a_word_on_its_older_page(monkeypatch):
    bundle = Path(__file__).parents[1] / "promises/bundles/format-1/classifier"
    with visit(onnxpress.serve(bundle, port=0)) as page:
        (expected,) = onnxpress.run(bundle, [page.input_value("textarea")], precision="int8")
        assert bars(page) == pytest.approx(percentages(expected), abs=0.5)
    monkeypatch.setattr(Harness, "adapter", lambda self: None)
    result = onnxpress.verify(bundle, browser=True)
    (check,) = [check for check in result.checks if "demo page" in check.name]
    assert result.passed and check.passed is None and "build it again" in check.note


def test_chunks_load_in_onnxruntime_web_and_undeclared_ones_fail_the_pipeline(
    classifier, tmp_path, monkeypatch, capsys
):
    bundle = shutil.copytree(classifier, tmp_path / "out")
    config = json.loads((bundle / "config.json").read_text())
    del config["transformers.js_config"]
    (bundle / "config.json").write_text(json.dumps(config))
    write_manifest(bundle, dataclasses.replace(read_manifest(bundle), hashes=hash_files(bundle)))
    monkeypatch.setattr(Harness, "adapter", lambda self: None)
    done = command(capsys, "verify", bundle, "--browser")
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    assert done.status == 1
    assert "not run int8 webgpu Chromium found no WebGPU adapter" in lines
    for start in ("ok int8 wasm", "FAILED Transformers.js"):
        assert any(line.startswith(start) for line in lines)


def test_a_session_casts_its_inputs_and_says_what_went_wrong(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        g (int32[n] i, bool[n] b, float16 h) => (int64[n] j, bool[n] c, float16 k) {
            j = Cast<to=7>(i) c = Not(b) k = Identity(h)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    too_new = onnx.load(random_chain(tmp_path / "new.onnx"))
    too_new.opset_import[0].version = 99
    onnx.save(too_new, tmp_path / "new.onnx")
    with open_harness() as harness:
        session = BrowserSession(harness, tmp_path / "m.onnx")
        for count in (2, 0):
            outputs = session({"i": np.array([-5, 7][:count]), "b": np.array([1, 0][:count]), "h": 1.5, "more": 0})
            assert [array.tolist() for array in outputs.values()] == [[-5, 7][:count], [False, True][:count], 1.5]
        assert [array.dtype for array in outputs.values()] == [np.int64, bool, np.float16]
        with pytest.raises(OnnxpressError, match="needs the input b, h"):
            session({"i": np.ones(2)})
        with pytest.raises(OnnxpressError, match=r"fails on this input.*rank"):
            session({"i": np.ones((2, 2)), "b": np.ones(2), "h": 0})
        with pytest.raises(BrowserLoadError, match=r"ERROR_MESSAGE: ONNX Runtime only .* 99"):
            BrowserSession(harness, tmp_path / "new.onnx")


def test_attention_over_many_tokens_is_right_on_webgpu(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[1,40,64] x) => (float[1,40,64] y) { y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    feed = {"x": np.random.default_rng(0).standard_normal((1, 40, 64)) / 2}
    with open_harness() as harness:
        if harness.adapter() is None:
            pytest.skip("Chromium found no WebGPU adapter")
        actual = BrowserSession(harness, tmp_path / "m.onnx", "webgpu")(feed)
    np.testing.assert_allclose(actual["y"], Session(tmp_path / "m.onnx")(feed)["y"], atol=1e-4)
