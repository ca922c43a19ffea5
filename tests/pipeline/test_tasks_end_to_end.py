"""Every task, from a tiny checkpoint to predictions, held to Transformers itself."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from tiny_models import SIZES, save_bert, save_image_processor, save_vit

import onnxpress
from onnxpress.runtime.tasks import TASKS

TEXT = "the film, good?"
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))


def build(folder, **options):
    result = onnxpress.build(
        folder, folder.parent / "out", precision="fp32,int8", samples=12, min_agreement=0, calibration=False, **options
    )
    assert result.passed
    assert all(check.passed for check in result.checks)
    assert not any(report.backed_off for report in result.rewrites)
    assert result.files[1].fidelity.db > 20
    return result, onnxpress.load(result.bundle, precision="fp32")


def count(result, name):
    return next(report.count for report in result.rewrites if name in report.name)


def original(folder, head, *texts):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, head).from_pretrained(folder)(**tokens), tokens


def test_every_task_has_a_test_here():
    elsewhere = ("tensors", "audio-classification", "automatic-speech-recognition", "zero-shot-image-classification")
    elsewhere += ("zero-shot-classification", "sparse-embedding", "multi-vector-embedding", "object-detection")
    for task in TASKS:
        is_here = f"test_{task.name.replace('-', '_')}" in globals()
        assert is_here or task.processor.generates or task.name in elsewhere


def test_text_classification(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification", num_labels=3)
    result, model = build(folder, labels="low,mid,high")
    assert (result.task, count(result, "attention"), count(result, "rows that are read")) == (
        "text-classification",
        2,
        4,
    )
    assert [check.name for check in result.checks] == [
        "1 x 7",
        "3 x 1",
        "1 x 1",
        "2 x 13",
        "5 x 23, right padding",
        "4 x 17, left padding",
        "2 x 11, holes in the mask",
        "2 x 48, right padding",
    ]
    assert json.loads((result.bundle / "config.json").read_text())["label2id"] == {"low": 0, "mid": 1, "high": 2}
    for texts in ([TEXT], [TEXT, "bad"]):
        expected = original(folder, "BertForSequenceClassification", *texts)[0].logits.softmax(-1)[0]
        (prediction,) = model([tuple(texts) if len(texts) > 1 else TEXT])
        scores = {label.label: label.score for label in prediction.labels}
        assert [scores[name] for name in ("low", "mid", "high")] == pytest.approx(expected.tolist(), abs=1e-5)
    assert [prediction.truncated for prediction in model(["good " * 60, ""])] == [True, False]


def test_token_classification(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForTokenClassification", id2label={0: "B-A", 1: "B-B"})
    _, model = build(folder)
    tags = original(folder, "BertForTokenClassification", "the good film")[0].logits[0, 1:-1].argmax(-1)
    spans = model(["the good film", "a much longer text beside it"])[0].spans
    assert [(span.text, span.label) for span in spans] == list(
        zip(["the", "good", "film"], ("AB"[tag] for tag in tags), strict=True)
    )


def test_question_answering(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForQuestionAnswering")
    _, model = build(folder)
    words = ["the", "bad", "film", "good"]
    outputs, _ = original(folder, "BertForQuestionAnswering", "good", " ".join(words))
    starts, ends = outputs.start_logits[0, 3:7], outputs.end_logits[0, 3:7]
    first, last = max(((a, b) for a in range(4) for b in range(a, 4)), key=lambda span: starts[span[0]] + ends[span[1]])
    assert model(" ".join(words), query="good")[0].spans[0].text == " ".join(words[first : last + 1])


def test_fill_mask(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForMaskedLM")
    result, model = build(folder)
    expected = original(folder, "BertForMaskedLM", "the [MASK] film")[0].logits[0, 2].softmax(-1).max()
    assert model("the [MASK] film")[0].labels[0].score == pytest.approx(float(expected), abs=1e-5)
    tables = [weight for weight in result.files[1].weights if 84 in weight.shape]
    assert [weight.stored_as for weight in tables] == ["int8"]  # tied, and so stored once
    with pytest.raises(onnxpress.OnnxpressError, match=r"\[MASK\] exactly once"):
        model("no gap")


def test_text_ranking(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    result, model = build(folder, opset=18, target="portable")
    assert result.task == "text-ranking"
    assert onnxpress.inspect(result.bundle).opsets == {"ai.onnx": 18}
    expected = [
        float(original(folder, "BertForSequenceClassification", TEXT, text)[0].logits.sigmoid())
        for text in ("bad", "the good film")
    ]
    assert [p.score for p in model(["bad", "the good film"], query=TEXT)] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(onnxpress.OnnxpressError, match="--query"):
        model("a document alone")


def test_feature_extraction(tmp_path):
    folder = save_bert(tmp_path / "model")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    configs = {
        "1_Pooling": {
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": True,
            "pooling_mode_max_tokens": True,
        },
        "2_Dense": {"in_features": 192, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for path, config in configs.items():
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
    dense = torch.nn.Linear(192, 8).requires_grad_(False)
    safetensors.torch.save_file(
        {"linear.weight": dense.weight, "linear.bias": dense.bias}, folder / "2_Dense/model.safetensors"
    )

    result, model = build(folder)
    hidden = original(folder, "BertModel", TEXT)[0].last_hidden_state[0]
    expected = torch.nn.functional.normalize(
        dense(torch.cat([hidden[0], hidden.amax(0), hidden.mean(0)])).tanh(), dim=0
    )
    assert model([TEXT, "a longer text, so that the first is padded"])[0].vector == pytest.approx(
        expected.tolist(), abs=1e-5
    )
    assert count(result, "without padding") == 12
    described = onnxpress.inspect(result.bundle)
    assert [(port.name, port.shape) for port in described.outputs] == [
        ("last_hidden_state", ("batch_size", "sequence_length", 64)),
        ("sentence_embedding", ("batch_size", 8)),
    ]
    assert (result.bundle / "1_Pooling/config.json").is_file()


def test_image_classification(tmp_path):
    folder = save_vit(tmp_path / "model", "ViTForImageClassification", num_labels=4)
    _, model = build(folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(PICTURE, return_tensors="pt")
    expected = transformers.ViTForImageClassification.from_pretrained(folder)(**pixels).logits.softmax(-1).detach()
    assert model(PICTURE)[0].labels[0].score == pytest.approx(float(expected.max()), abs=1e-4)


def test_image_feature_extraction(tmp_path):
    folder = tmp_path / "model"
    torch.manual_seed(0)
    vision, text = {**SIZES, "image_size": 32, "patch_size": 8}, {**SIZES, "vocab_size": 5000}
    clip = transformers.CLIPModel(transformers.CLIPConfig(vision_config=vision, text_config=text, projection_dim=16))
    clip.eval().save_pretrained(folder)
    save_image_processor(folder)
    result, model = build(folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(PICTURE, return_tensors="pt")
    assert model(PICTURE)[0].vector == pytest.approx(
        clip.get_image_features(**pixels).pooler_output[0].tolist(), abs=1e-4
    )
    assert not any("text" in weight.name for weight in result.files[0].weights)
    assert result.original_size < 2 * result.files[0].size
