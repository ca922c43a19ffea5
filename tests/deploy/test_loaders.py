"""Run the snippets of docs/deploy.md and of the model card in the loaders that they are for."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
import yaml
from tiny_models import save_bert

import onnxpress
from onnxpress.export.folder import with_common_sizes
from onnxpress.export.tokenizer_files import settle_tokenizer
from onnxpress.precisions import PRECISIONS
from onnxpress.runtime.processors.tokenization import TextSettings

PAGE = (Path(__file__).parents[2] / "docs/deploy.md").read_text(encoding="utf-8")
QUERY, TEXTS = "the film?", ["good", "the bad film, " * 5, "far too long, " * 40]
QUICK = {"samples": 8, "calibration": False, "search_seconds": 0}
EVERY_PRECISION = [precision.name for precision in PRECISIONS]
# Each is laid over this environment, without its dependencies. That leaves out OpenVINO's telemetry.
PACKAGES = {
    "old": "onnxruntime==1.22.0",
    "openvino": "openvino==2026.5.1",
    "optimum": "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 "
    "sentence-transformers==5.7.0 scikit-learn scipy joblib cloudpickle threadpoolctl narwhals",
}


def snippet(heading, bundle, index=0, file="model_quantized.onnx"):
    code = re.findall("```python\n(.*?)```", PAGE.partition(f"\n## {heading}\n")[2], re.DOTALL)[index]
    return code.replace('"out', f'"{bundle.as_posix()}').replace("model_quantized.onnx", file)


def card_snippets(bundle):
    card = (bundle / "README.md").read_text(encoding="utf-8").replace("path/to/bundle", bundle.as_posix())
    return re.findall("```python\n(.*?)```", card, re.DOTALL)


def run_here(code):
    names = {"texts": TEXTS, "query": QUERY}
    exec(code, names)
    return np.array(names.get("answers"))


def run_with(packages, folder, snippets):
    """The `answers` of each snippet, from one process that has those packages."""
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        folder / packages,
    ]
    subprocess.run([*pip, *PACKAGES[packages].split()], check=True)
    script = [
        "import json, sys, numpy",
        "sys.modules['openvino_telemetry'] = sys.modules['kernels'] = None",  # `kernels` needs the newer Hub client
        f"texts, query, found, answers = {TEXTS!r}, {QUERY!r}, [], None",
        *(f"{code}\nfound.append(numpy.array(answers).tolist())" for code in snippets),
        "print(json.dumps(found))",
    ]
    settings = {"PYTHONPATH": str(folder / packages), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([sys.executable, "-c", "\n".join(script)], env=os.environ | settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return [np.array(answers) for answers in json.loads(done.stdout.splitlines()[-1])]


def vectors(bundle, precision="int8"):
    return np.array(
        [prediction.vector for prediction in onnxpress.load(bundle, precision=precision, engine="onnxruntime")(TEXTS)]
    )


def scores(bundle):
    """As logits, which the other loaders give."""
    shares = np.array(
        [prediction.score for prediction in onnxpress.load(bundle, engine="onnxruntime")(TEXTS, query=QUERY)]
    )
    return np.log(shares / (1 - shares))


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """As all-MiniLM-L6-v2 does, it stores lengths from its training. Its modules are in the newest spelling."""
    folder = save_bert(tmp_path_factory.mktemp("checkpoint"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, max_length=8, extra_special_tokens=["film"])
    tokenizer("good", padding="max_length", truncation=True, max_length=8)
    tokenizer.save_pretrained(folder)
    kinds = {"": "Transformer", "pool": "Pooling", "norm": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.newer.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"embedding_dimension": 64, "pooling_mode": "mean"}')
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return folder


@pytest.fixture(scope="module")
def embedder(checkpoint, tmp_path_factory):
    return onnxpress.build(
        checkpoint, tmp_path_factory.mktemp("cpu"), precision=EVERY_PRECISION, pooling="cls", **QUICK
    ).bundle


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    """Its tokenizer would not return the token types that it needs, and it has no model.onnx."""
    folder = save_bert(tmp_path_factory.mktemp("ranker"), "BertForSequenceClassification", num_labels=1)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "TokenizersBackend", "model_input_names": ["input_ids", "attention_mask"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return onnxpress.build(folder, tmp_path_factory.mktemp("ranking"), **QUICK).bundle


def test_fastembed(embedder, ranker):
    assert distance(run_here(snippet("fastembed", embedder)), vectors(embedder)) < 1e-5
    assert distance(run_here(snippet("fastembed", ranker, 1)), scores(ranker)) < 1e-5


def test_the_cards_snippets_run(embedder, ranker, capsys):
    for bundle, output in ((embedder, "sentence_embedding"), (ranker, "logits")):
        with_onnxpress, alone = card_snippets(bundle)
        run_here(with_onnxpress)
        run_here(alone)
        assert f"{output} [[" in capsys.readouterr().out
    assert yaml.safe_load((embedder / "README.md").read_text().split("---\n")[1])["license"] == "apache-2.0"


@pytest.mark.installs
def test_onnx_runtime_1_22_runs_what_inspect_says_it_can(embedder, tmp_path):
    needs = {name: onnxpress.inspect(embedder, precision=name).oldest_runtime.version for name in EVERY_PRECISION}
    assert {name: version for name, version in needs.items() if version > "1.22"} == {"int4-fp16": "1.23"}
    precisions = [precision for precision in PRECISIONS if needs[precision.name] <= "1.22"]
    snippets = [snippet("ONNX Runtime", embedder, file=precision.file_name) for precision in precisions]
    *found, version = run_with("old", tmp_path, [*snippets, "answers = onnxruntime.__version__"])
    assert version == "1.22.0"
    assert_as_close_as_ours(found, embedder, precisions)


@pytest.mark.installs
def test_portable_files_pass_the_checker_and_run_in_openvino(checkpoint, tmp_path):
    bundle = onnxpress.build(checkpoint, tmp_path / "out", precision=EVERY_PRECISION, target="portable", **QUICK).bundle
    for precision in PRECISIONS:
        onnx.checker.check_model(bundle / "onnx" / precision.file_name, full_check=True)
    snippets = [snippet("OpenVINO", bundle, file=precision.file_name) for precision in PRECISIONS]
    *found, _ = run_with("openvino", tmp_path, [*snippets, card_snippets(bundle)[1]])
    assert_as_close_as_ours(found, bundle, PRECISIONS)


def assert_as_close_as_ours(found, bundle, precisions):
    """Engines round differently, so each file may be as far from fp32 as here, within the 6 dB that `verify` allows."""
    exact = vectors(bundle, "fp32")
    for name, answers in zip((precision.name for precision in precisions), found, strict=True):
        assert distance(answers, exact) < 2 * distance(vectors(bundle, name), exact) + 1e-5, name


@pytest.mark.installs
def test_optimum_and_sentence_transformers_on_transformers_4(embedder, ranker, tmp_path):
    logits, embeddings = run_with(
        "optimum", tmp_path, [snippet("Optimum", ranker), snippet("sentence-transformers", embedder)]
    )
    assert distance(logits[:, 0], scores(ranker)) < 1e-5
    assert distance(embeddings, vectors(embedder)) < 1e-5


def test_the_layout_that_text_embeddings_inference_parses(embedder):
    def read(name):
        return json.loads((embedder / name).read_text())

    assert read("sentence_bert_config.json")["max_seq_length"] == 48
    pooling = read("1_Pooling/config.json")
    assert (pooling["pooling_mode_cls_token"], pooling["pooling_mode_mean_tokens"]) == (True, False)
    for config, added in (
        (transformers.DistilBertConfig(), {"hidden_size": 768, "num_hidden_layers": 6}),
        (transformers.GPT2Config(), {}),
    ):
        assert with_common_sizes(config.to_dict(), config) == config.to_dict() | added


def test_transformers_5_reads_the_settled_tokenizer_as_it_did_the_original(checkpoint, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(checkpoint)
    original.save_pretrained(tmp_path)
    settle_tokenizer(tmp_path, TextSettings(48), ["input_ids", "attention_mask"])
    settled = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert list(settled("good")) == ["input_ids", "attention_mask"]
    assert settled(TEXTS).input_ids == original(TEXTS).input_ids
    assert settled.all_special_tokens == original.all_special_tokens
