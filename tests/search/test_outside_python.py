"""A bundle's reference cases, against the model's own library, and in Node by the script of docs/outside-python.md."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from rewrite_kit import graph
from tiny_models import save_bert, save_decoder, save_vit

import onnxpress
from onnxpress.web.runtime import TRANSFORMERS_JS_VERSION

PAGE = (Path(__file__).parents[2] / "docs/outside-python.md").read_text(encoding="utf-8")
QUICK = {"samples": 8, "calibration": False, "min_agreement": 0}
_PIPELINE = """
import { pipeline } from "@huggingface/transformers";
console.log(JSON.stringify(await (await pipeline("text-classification", process.argv[2]))(process.argv[3])));
"""


def cases(bundle):
    return json.loads((bundle / "reference/cases.json").read_bytes())["cases"]


def classifier(folder, **config):
    return save_bert(folder, "BertForSequenceClassification", **config)


def test_the_cases_are_the_librarys_and_none_is_the_users(embedder, rows, pairs, tmp_path):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(str(embedder))
    found = cases(onnxpress.build(embedder, tmp_path / "out", precision="fp32", data=pairs, samples=32).bundle)
    assert len(found) == 4 and not {case["text"] for case in found} & {text for row in rows for text in row.values()}
    for case in found:
        text = library.prompts.get(case.get("prompt_name"), "") + case["text"]
        assert case["calls"][0]["inputs"]["input_ids"] == library.tokenize([text])["input_ids"].tolist()
        np.testing.assert_allclose(case["prediction"]["vector"], library.encode(text), atol=1e-5)
    assert found[-1]["prediction"]["truncated"]


def test_an_image_is_saved_beside_its_case(tmp_path):
    folder = save_vit(tmp_path / "m", "ViTForImageClassification")
    bundle = onnxpress.build(folder, tmp_path / "out", precision="fp32", samples=8).bundle
    (case, *_), library = cases(bundle), transformers.pipeline("image-classification", str(folder))
    assert case["prediction"]["labels"][0] == pytest.approx(library(str(bundle / "reference" / case["image"]))[0])


def test_a_bundle_that_was_never_run_has_token_ids_and_no_answers(tmp_path):
    folder = classifier(tmp_path / "m")
    (case, *_) = cases(onnxpress.build(folder, tmp_path / "out", verify=False).bundle)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(case["text"], truncation=True, max_length=48)
    assert "prediction" not in case and case["calls"][0]["inputs"]["input_ids"] == [theirs["input_ids"]]


def test_large_answers_are_left_out(tmp_path):
    onnx.save(graph("float[B,9000] x", "float[B,9000] y", "y = Softplus(x)"), tmp_path / "m.onnx")
    bundle = onnxpress.build(tmp_path / "m.onnx", tmp_path / "out", precision="fp32").bundle
    assert cases(bundle) and (bundle / "reference/cases.json").stat().st_size < 10_000


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Runs a script in a folder that has Transformers.js. The package's install scripts only fetch CUDA's libraries."""
    if not (npm := shutil.which("npm")):
        (pytest.fail if os.environ.get("ONNXPRESS_REQUIRE_BROWSER") else pytest.skip)("Needs Node.js and npm.")
    folder = tmp_path_factory.mktemp("node")
    package = f"@huggingface/transformers@{TRANSFORMERS_JS_VERSION}"
    flags = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run([npm, "install", *flags, package], check=True)

    def run(script, *words):
        (folder / "script.mjs").write_text(script, encoding="utf-8")
        return subprocess.run(["node", "script.mjs", *words], cwd=folder, capture_output=True, encoding="utf-8")

    return run


def check(node, bundle):
    return node(re.search("```js\n(.*?)```", PAGE, re.DOTALL)[1], bundle)


@pytest.mark.installs
def test_the_pages_script_reproduces_an_embedder_and_notices_a_wrong_prompt(node, built, tmp_path):
    done = check(node, built.bundle)
    assert done.returncode == 0 and done.stdout.count("sentence_embedding agrees") == 4, done.stderr
    wrong = shutil.copytree(built.bundle, tmp_path / "wrong")
    (wrong / "tokens.json").write_text(
        json.dumps(json.loads((wrong / "tokens.json").read_bytes()) | {"prefix": "bad "})
    )
    assert "AssertionError" in check(node, wrong).stderr


@pytest.mark.installs
@pytest.mark.parametrize(
    ("save", "options"),
    [
        (lambda folder: classifier(folder, num_labels=1), {"task": "text-ranking", "target": "portable"}),
        (save_decoder, {"prompt": "zerank"}),
    ],
)
def test_the_pages_script_reproduces_a_ranker(node, tmp_path, save, options):
    done = check(node, onnxpress.build(save(tmp_path / "m"), tmp_path / "out", **options, **QUICK).bundle)
    assert done.returncode == 0 and done.stdout.count("agrees") >= 3, done.stderr


@pytest.mark.installs
def test_a_trimmed_classifier_loads_as_a_pipeline_with_no_options(node, tmp_path):
    options = {"data": ["the good film", "bad"] * 4, "trim_vocabulary": True, **QUICK}
    bundle = onnxpress.build(classifier(tmp_path / "m"), tmp_path / "out", **options).bundle
    assert check(node, bundle).returncode == 0
    case = cases(bundle)[0]
    done = node(_PIPELINE, bundle, case["text"])
    assert json.loads(done.stdout) == [pytest.approx(case["prediction"]["labels"][0], abs=0.01)], done.stderr


@pytest.mark.installs
def test_a_taggers_windows_are_pythons(node, tmp_path):
    folder = save_bert(tmp_path / "m", "BertForTokenClassification", id2label={0: "O", 1: "B-X"})
    bundle = onnxpress.build(folder, tmp_path / "out", precision="fp32", samples=8).bundle
    long = cases(bundle)[-1]
    opening = re.search("```js\n(.*?)\n// The graph's", PAGE, re.DOTALL)[1]
    script = f"{opening}console.log(JSON.stringify(tokens.windows(process.argv[3]).rows.map((row) => row.ids)));"
    rows = json.loads(node(script, bundle, long["text"]).stdout)
    pythons = [[id for id in row if id] for call in long["calls"] for row in call["inputs"]["input_ids"]]
    assert len(rows) > 1 and sorted(rows) == sorted(pythons)
