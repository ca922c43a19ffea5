"""The scripts in examples/, on tiny models."""

import json
import runpy
from pathlib import Path

import torch
import transformers
from tiny_models import command, save_decoder, save_vit

import onnxpress
from onnxpress.data.built_in import built_in_samples
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Kind

EXAMPLES = Path(__file__).parents[2] / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_the_entity_linker(bert, tmp_path):
    result = main_of("entity_linker")(bert, tmp_path)
    rewrites = {rewrite.name: rewrite for rewrite in result.rewrites}
    assert result.passed and [file.precision for file in result.files] == ["fp32", "int8", "fp16"]
    assert all(check.passed for check in result.checks)
    assert rewrites["matmuls cut to the rows that are read"].count == 4
    assert rewrites["matmuls run without padding"].count == rewrites["matmuls run without padding"].candidates > 0
    assert onnxpress.verify(tmp_path).passed


def test_the_document_classifier_beside_pytorch(bert, tmp_path, capsys):
    main_of("document_models")(bert, tmp_path, ["text-classification"])
    printed = capsys.readouterr().out
    assert "passed" in printed and "(PyTorch)" in printed and "model_quantized." in printed
    assert len(onnxpress.run(tmp_path / "text-classification", "the film " * 50)[0].labels) == 4
    for file in tmp_path.glob("*/*.json"):
        assert str(bert) not in file.read_text()


def test_the_document_tagger_by_the_command(tmp_path, bert, capsys):
    script, init = EXAMPLES / "document_models.py", {"encoder": str(tmp_path), "num_labels": 17}
    transformers.DistilBertConfig(vocab_size=100, n_layers=1, n_heads=2, dim=32).save_pretrained(tmp_path)
    torch.save(runpy.run_path(str(script))["DocumentTagger"](**init).state_dict(), tmp_path / "best.pt")
    flags = ["--init", json.dumps(init), "--weights", tmp_path / "best.pt", "--tokenizer", bert]
    flags += ["--task", "token-classification", "--precision", "fp32", "--samples", 8]
    assert command(capsys, "build", f"{script}:DocumentTagger", "-o", tmp_path / "out", *flags).status == 0
    assert len(json.loads((tmp_path / "out/config.json").read_text())["id2label"]) == 17


def test_the_image_embedder(tmp_path, capsys):
    images = [tmp_path / "a.png", tmp_path / "b.png"]
    for path, sample in zip(images, built_in_samples(Kind.IMAGE).samples, strict=False):
        open_image(sample.image).save(path)
    assert main_of("image_embedder")(save_vit(tmp_path / "vit"), tmp_path / "out", images, "cls").passed
    assert f"1.000 {images[0]}" in capsys.readouterr().out


def test_the_reranker(tmp_path, capsys):
    model = save_decoder(tmp_path / "zerank-tiny", num_hidden_layers=1)
    result = main_of("reranker")(model, tmp_path / "out", samples=8)
    assert [file.precision for file in result.files] == ["int8", "int4"] and result.files[0].fidelity.db > 20
    assert "its prompt is zerank" in result.notes[0] and capsys.readouterr().out.count("Oslo is") == 2
