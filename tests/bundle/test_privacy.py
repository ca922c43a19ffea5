"""Every kind of source and data, with marked secrets: no byte of the bundle has one."""

import json
import re
import zipfile

import numpy as np
import onnx
import pytest
import soundfile
import torch
from safetensors.torch import save_file
from tiny_models import random_chain, save_bert, save_decoder
from tiny_senses import save_towers, save_wav2vec2

import onnxpress
from onnxpress.data.built_in import built_in_samples
from onnxpress.export.paths import remove_paths, without_paths
from onnxpress.runtime.sample import Kind

MARK = "zq7secret"
NUMBER = np.float32(0.73737373)
CODE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x) if x.shape[0] < 40 else self.layer(x).relu()
"""


def add_settings(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def with_paths(folder):
    """As libraries and training scripts leave them."""
    for path in folder.glob("*config.json"):
        add_settings(path, _name_or_path=str(folder), run={"output_dir": MARK, "logs": [f"{folder}/a b"]})
    return folder


def texts(home):
    model = with_paths(save_bert(home / MARK, "BertForTokenClassification"))
    rows = "".join(f"{MARK} the film {number},{MARK}\n" for number in range(10))
    (home / f"{MARK}.csv").write_text(f"{MARK} title\ntext,label\n{rows},{MARK}\n")
    return model, {"data": home / f"{MARK}.csv", "target": "web"}, r"line \d+"


def pairs_by_prompt(home):
    (home / f"{MARK}.txt").write_text("{query} {document}")
    data = [(f"{MARK} {number // 2}", f"{number} {MARK}") for number in range(4)]
    options = {"data": data, "prompt": str(home / f"{MARK}.txt"), "score_tokens": "yes,no"}
    return with_paths(save_decoder(home / MARK, num_hidden_layers=1)), options, r"item \d+"


def generation(home):
    return with_paths(save_decoder(home / MARK, num_hidden_layers=1)), {"data": [MARK, f"a {MARK}"]}, r"item \d+"


def class_folders(home):
    for number, sample in enumerate(built_in_samples(Kind.IMAGE).samples[:4]):
        (folder := home / f"{MARK} photos" / f"{'ab'[number % 2]} {MARK}").mkdir(parents=True, exist_ok=True)
        sample.image.save(folder / f"{MARK}{number}.png")
    (folder / f"{MARK}.doc").touch()
    options = {"data": folder.parent, "task": "zero-shot-image-classification"}
    return with_paths(save_towers(home / MARK, "CLIP")), options, r"file \d+"


def recordings(home):
    (folder := home / f"{MARK} clips").mkdir()
    for number in range(2):
        soundfile.write(folder / f"{MARK}{number}.wav", np.random.default_rng(number).normal(0, 0.1, 8000), 16000)
        (folder / f"{MARK}{number}.txt").write_text(MARK)
    return with_paths(save_wav2vec2(home / MARK)), {"data": folder}, r"file \d+"


def arrays(home):
    rows = np.random.default_rng(0).standard_normal((10, 64), np.float32)
    np.fill_diagonal(rows, NUMBER)  # in each row, but no column's mean or range, which calibration does keep
    np.savez(home / f"{MARK}.npz", x=rows)
    return home / f"{MARK}.npz"


def onnx_file(home):
    model = onnx.load(path := random_chain(home / f"{MARK}.onnx"))
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.doc_string = f'File "{path}", line 3'
        part.metadata_props.add(key="trace", value=f"trained on {home}/data.yaml")
    onnx.save(model, path)
    options = {"data": arrays(home), "precision": "fp32,int8", "calibration": True}
    onnxpress.build(path, home / f"{MARK} plan", **options, min_agreement=0)
    return path, {**options, "plan": home / f"{MARK} plan"}, r"row \d+"


def module(home):
    (home / f"{MARK}.py").write_text(CODE)
    save_file({"layer.weight": torch.randn(64, 64), "layer.bias": torch.zeros(64)}, home / f"{MARK}.safetensors")
    options = {"weights": home / f"{MARK}.safetensors", "init": {"vocabulary": f"{MARK}.txt"}}
    options |= {"data": arrays(home), "example_inputs": arrays(home), "dynamic_axes": {"x": [0]}}
    return f"{home / MARK}.py:Net", options, r"row \d+"


def contents(path):
    yield path.name.encode() + path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())


@pytest.mark.parametrize("case", [texts, pairs_by_prompt, generation, class_folders, recordings, onnx_file, module])
def test_no_byte_of_a_bundle_is_the_users(case, tmp_path):
    (home := tmp_path / f"{MARK}-home").mkdir()
    model, options, row = case(home)
    options = {"precision": "int8", "min_agreement": 0, "search_seconds": 0, "calibration": False, **options}
    bundle = onnxpress.build(model, home / f"{MARK}-out", **options).bundle

    secrets = (MARK.encode(), MARK.upper().encode(), bytes(tmp_path), NUMBER.tobytes(), b"data:image")
    files = [path for path in bundle.rglob("*") if path.is_file()]
    assert [(path.name, s) for path in files for content in contents(path) for s in secrets if s in content] == []
    assert re.search(f"<th>{row}</th>", (bundle / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("cannot load /home/ann/m.onnx now", "cannot load <path> now"),
        ('File "/home/ann lee/m.py", line 3', 'File "<path>", line 3'),
        (r"data=C:\Users\ann\d.yaml", "data=<path>"),
        ("in ~/runs and ../runs", "in <path> and <path>"),
        *((text, text) for text in ("https://example.org/a/b", "owner/name", "and/or 1/2/3", "</s> a/b", "a / b")),
    ],
)
def test_paths_are_told_from_other_text(text, public):
    assert without_paths(text) == public


def test_labels_and_tokens_that_look_like_paths_are_kept(tmp_path):
    kept = {"id2label": {"0": "/Arts/Music"}, "label2id": {"/Arts/Music": 0}, "eos_token": "/e/", "size": [1]}
    (tmp_path / "config.json").write_text(json.dumps(kept | {"text_config": {"_name_or_path": "mine"}}))
    remove_paths(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == kept | {"text_config": {}}
