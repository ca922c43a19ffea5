"""Bundles against sentence-transformers, on the settings that its folders may hold."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tiny_models import command, save_bert, save_byte_tokenizer, save_decoder

import onnxpress
from onnxpress.export.checkpoints.pooling import SENTENCE, TOKENS, Pool

TEXTS = ["the good film , the bad film", "bad", "a film " * 300]
PAIRS = [("good ?", text) for text in TEXTS]
PROMPTS = {"query": "the film ? ", "document": "good . "}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def vectors(predictions):
    return np.array([prediction.vector for prediction in predictions])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("prompt", [0, 2])
def test_every_pooling_is_theirs(mode, left, prompt):
    hidden = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([[6], [3], [4]])).long()
    features = {TOKENS: hidden, "attention_mask": mask.flip(1) if left else mask}
    expected = Pooling(4, mode, include_prompt=False)({**features, "prompt_length": prompt})[SENTENCE]
    if prompt:
        features["pooling_mask"] = features["attention_mask"] * (features["attention_mask"].cumsum(1) > prompt)
    torch.testing.assert_close(Pool([mode], left)(features)[SENTENCE], expected)


def test_prompts_outside_the_pooling_a_residual_and_a_shorter_vector(tmp_path, built, capsys):
    modules = [Transformer(str(save_bert(tmp_path / "m")), max_seq_length=20), Pooling(64, include_prompt=False)]
    modules += [Dense(64, 24, use_residual=True), Normalize()]
    original = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="document", truncate_dim=8)
    model = built(saved(original, tmp_path / "st"))
    for name in (None, "query"):
        np.testing.assert_allclose(vectors(model(TEXTS, prompt_name=name)), original.encode(TEXTS, name), atol=1e-5)
    assert [prediction.truncated for prediction in model(TEXTS)] == [False, False, True]
    finished = command(capsys, "run", tmp_path / "bundle", "good", "--prompt-name", "question")
    assert finished.status == 2 and "query, document" in finished.err


def test_prompts_can_be_given_to_a_model_that_stores_none(tmp_path, built):
    model = built(save_bert(tmp_path / "m"), prompts=json.dumps(PROMPTS), prompt_name="query")
    original = SentenceTransformer(str(tmp_path / "m"), prompts=PROMPTS)
    np.testing.assert_allclose(vectors(model(TEXTS)), original.encode(TEXTS, "query"), atol=1e-5)


def test_a_chat_template_keeps_its_end_when_a_text_is_cut(tmp_path, built):
    backbone = Transformer(str(save_decoder(tmp_path / "m")), max_seq_length=60)
    original = SentenceTransformer(modules=[backbone, Pooling(64, "lasttoken")], prompts=PROMPTS)
    assert "message" in backbone.modality_config
    model = built(saved(original, tmp_path / "st"))
    for name in (None, "query"):
        np.testing.assert_allclose(vectors(model(TEXTS, prompt_name=name)), original.encode(TEXTS, name), atol=1e-4)


def test_a_t5_encoder(tmp_path, built):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=save_byte_tokenizer(tmp_path / "m"), **sizes)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "m")
    (tmp_path / "m/chat_template.jinja").unlink()
    original = SentenceTransformer(modules=[Transformer(str(tmp_path / "m"), max_seq_length=40), Pooling(32)])
    np.testing.assert_allclose(
        vectors(built(saved(original, tmp_path / "st"))(TEXTS)), original.encode(TEXTS), atol=1e-4
    )


def of_modules(folder):
    head = Dense(64, 1, activation_function=None, module_output_name="scores")
    return CrossEncoder(modules=[Transformer(str(save_bert(folder))), Pooling(64, "cls"), head])


def by_logits(folder):
    return CrossEncoder(str(save_decoder(folder)), max_length=80)


def with_tanh(folder):
    classifier = save_bert(folder, "BertForSequenceClassification", num_labels=1)
    return CrossEncoder(str(classifier), activation_fn=torch.nn.Tanh())


@pytest.mark.parametrize("make", [of_modules, by_logits, with_tanh])
def test_a_rankers_score_is_what_predict_gives(tmp_path, built, make):
    original = make(tmp_path / "m")
    scores = [prediction.score for prediction in built(saved(original, tmp_path / "ce"))(PAIRS)]
    np.testing.assert_allclose(scores, original.predict(PAIRS), atol=1e-5)


def test_an_onnx_file_is_pooled_as_the_files_beside_it_say(tmp_path, built):
    modules = [Transformer(str(save_bert(tmp_path / "m"))), Pooling(64, "cls"), Dense(64, 8), Normalize()]
    original = SentenceTransformer(modules=modules, prompts=PROMPTS)
    folder = saved(original, tmp_path / "st")
    onnxpress.build(folder, tmp_path / "first", precision="fp32", target="portable", verify=False)
    onnxpress.optimize(
        tmp_path / "first/onnx/model.onnx", folder / "model.onnx", outputs="last_hidden_state", target="portable"
    )
    found = built(folder / "model.onnx")(TEXTS, prompt_name="query")
    np.testing.assert_allclose(vectors(found), original.encode(TEXTS, "query"), atol=1e-5)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    modules = [Transformer(str(save_bert(folder / "m"))), Pooling(64), Dense(64, 8)]
    return saved(SentenceTransformer(modules=modules), folder / "st")


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        ("1_Pooling/config.json", "skip_first_tokens", 3),
        ("2_Dense/config.json", "gate", True),
        ("2_Dense/config.json", "activation_function", "my_package.Swish"),
        ("sentence_bert_config.json", "query_length", 8),
        ("sentence_bert_config.json", "config_args", {"num_hidden_layers": 1}),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("config_sentence_transformers.json", "query_prefix", "[Q] "),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, plain, file, setting, value):
    folder = shutil.copytree(plain, tmp_path / "st")
    edit(folder / file, **{setting: value})
    (folder / "model.safetensors").write_bytes(b"")  # the refusal must come before the weights are read
    with pytest.raises(onnxpress.OnnxpressError, match=setting):
        onnxpress.build(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "kind"), [("config_setfit.json", "SetFit"), ("model_head.pkl", "SetFit"), ("gliner_config.json", "GLiNER")]
)
def test_another_librarys_model_is_refused_by_name(tmp_path, plain, file, kind):
    folder = shutil.copytree(plain, tmp_path / "st")
    (folder / file).write_text("{}")
    with pytest.raises(onnxpress.OnnxpressError, match=kind):
        onnxpress.build(folder, tmp_path / "out")


def test_a_fault_in_our_pooling_fails_the_build(tmp_path, plain, monkeypatch, capsys):
    monkeypatch.setattr(Pool, "_pooled", lambda self, mode, features: features[TOKENS][:, 0])
    finished = command(capsys, "build", plain, "-o", tmp_path / "out", "--precision", "fp32", "--samples", "4")
    assert finished.status == 1
    assert "DIFFERS from sentence-transformers' encode" in finished.out
    with pytest.raises(onnxpress.OnnxpressError, match="fell short"):
        onnxpress.load(tmp_path / "out")
