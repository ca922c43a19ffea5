"""Bundles against Transformers' pipelines and `generate`."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from tiny_models import WORDS, command, save_bert, save_decoder
from tiny_senses import save_whisper
from unbuilt_models import CLASSIFIER, TEXT, assert_classifies_alike, edit, unbuilt

import onnxpress
from onnxpress.runtime.processors.audio import noise
from onnxpress.runtime.processors.chat import ChatTemplate
from onnxpress.runtime.tasks import scoring


def test_a_fault_in_our_post_processing_fails_even_a_quantized_build(tmp_path, monkeypatch):
    monkeypatch.setitem(scoring.ACTIVATIONS, "softmax", lambda logits: scoring.softmax(1.05 * logits))
    result = onnxpress.build(save_bert(tmp_path / "m", CLASSIFIER), tmp_path / "out", samples=8, min_agreement=0)
    assert result.files[0].fidelity.met
    assert result.passed is False
    assert "DIFFERS from Transformers&#39; pipeline" in (tmp_path / "out/report.html").read_text()


def test_the_verdict_is_a_sentence_and_names_the_next_command(tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("\n".join(f"{number} good film" for number in range(16)))
    words = ["--data", tmp_path / "texts.txt", "--precision", "fp32", "--target", "web", "--labels", "no,yes"]
    out = command(capsys, "build", save_bert(tmp_path / "m", CLASSIFIER), "-o", tmp_path / "out", *words).out
    for text in (out, (tmp_path / "out/report.html").read_text()):
        assert "the same label on 8 of 8 of your samples" in text
        assert "times as fast as PyTorch on this CPU" in text
        assert "The times are not a browser" in text
        assert "under 0.01% error" in text
    assert out.splitlines()[-1] == f"Next: onnxpress serve {tmp_path / 'out'}"


def test_a_regression_gives_its_values_and_is_judged_by_them(tmp_path, built):
    folder = save_bert(tmp_path / "m", CLASSIFIER, num_labels=3, problem_type="regression")
    assert_classifies_alike(built(folder), transformers.pipeline("text-classification", str(folder)))
    manifest = json.loads((tmp_path / "bundle/onnxpress.json").read_text())
    assert manifest["result"]["files"][0]["fidelity"]["measure"] == "R squared"


def test_a_regression_with_one_output_is_no_ranker(tmp_path):
    folder = save_bert(tmp_path / "m", CLASSIFIER, num_labels=1, problem_type="regression")
    expected = transformers.pipeline("text-classification", str(folder))(TEXT)[0]["score"]
    assert unbuilt(folder)(TEXT)[0].score == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("words", [60, 5000])
def test_truncation_from_the_left(tmp_path, words):
    folder = save_bert(tmp_path / "m", CLASSIFIER)
    edit(folder / "tokenizer_config.json", truncation_side="left", model_max_length=12)
    text = " ".join(np.random.default_rng(0).choice(WORDS[-7:], words))
    assert_classifies_alike(unbuilt(folder), transformers.pipeline("text-classification", str(folder)), text)


def test_a_pair_gets_no_token_types_unless_its_tokenizer_gives_them(tmp_path):
    folder = save_bert(tmp_path / "m", CLASSIFIER)
    edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    expected = transformers.pipeline("text-classification", str(folder))({"text": TEXT, "text_pair": "bad"})
    assert unbuilt(folder)([(TEXT, "bad")])[0].labels[0].score == pytest.approx(expected["score"], abs=1e-5)


def test_a_bart_classifier_with_another_folders_tokenizer(tmp_path, built):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    config = transformers.BartConfig(
        vocab_size=len(WORDS), d_model=32, max_position_embeddings=48, init_std=0.2, **sizes, **ids
    )
    transformers.BartForSequenceClassification(config).save_pretrained(tmp_path / "m")
    with pytest.raises(onnxpress.OnnxpressError, match="--tokenizer"):
        onnxpress.build(tmp_path / "m", tmp_path / "out")
    model = built(tmp_path / "m", tokenizer=save_bert(tmp_path / "other"))
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "m"), tokenizer=str(tmp_path / "other"))
    assert_classifies_alike(model, pipeline)
    mixed = [TEXT, (TEXT, "bad")]  # with one end token, and with two
    assert [p.labels[0].score for p in model(mixed)] == pytest.approx([model([m])[0].labels[0].score for m in mixed])


def test_a_trainers_folder_names_its_checkpoints(tmp_path):
    for step in (500, 1000):
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
    with pytest.raises(onnxpress.OnnxpressError, match="checkpoint-500, checkpoint-1000"):
        onnxpress.build(tmp_path / "run", tmp_path / "out")


def test_shards_are_those_that_the_index_names(tmp_path):
    folder = save_decoder(tmp_path / "m", shard="100KB")
    expected = unbuilt(folder)("yes", max_new_tokens=4)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"part-0'))
    for shard in folder.glob("model-*"):
        shard.rename(shard.with_name(shard.name.replace("model-", "part-")))
    (folder / "model-stale.safetensors").write_bytes(b"not weights")
    assert unbuilt(folder, held_bytes=0)("yes", max_new_tokens=4) == expected


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 1}, {"forced_eos_token_id": 0}],
    ids=str,
)
def test_settings_that_change_greedy_text(tmp_path, settings):
    folder = save_decoder(tmp_path / "m")
    plain = unbuilt(folder)("no no", max_new_tokens=40)[0].text
    edit(folder / "generation_config.json", **settings, _from_model_config=False)
    pipeline = transformers.pipeline("text-generation", str(folder))
    tokens = pipeline.tokenizer("no no", return_tensors="pt")
    ids = pipeline.model.generate(**tokens, max_new_tokens=40, do_sample=False)[0, tokens["input_ids"].shape[1] :]
    assert unbuilt(folder)("no no", max_new_tokens=40)[0].text == pipeline.tokenizer.decode(ids, True) != plain


def test_a_chat_template_is_rendered_for_each_message(tmp_path):
    template = "{% for m in messages %}{% generation %}{{ m.content | trim | upper }}{% endgeneration %}"
    template += "{{ eos_token }}{{ m | tojson }}{% endfor %}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_decoder(tmp_path))
    messages = [{"role": "user", "content": " <é> {{ 1 + 1 }} "}]
    expected = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert ChatTemplate(template, tokenizer.special_tokens_map).render(messages) == expected


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'x' %}"]
)
def test_a_chat_template_reaches_nothing_beyond_its_messages(template):
    with pytest.raises(onnxpress.OnnxpressError, match="chat template"):
        ChatTemplate(template, {}).render([])


@pytest.mark.parametrize(
    ("settings", "call"),
    [
        ({}, {}),
        ({"forced_decoder_ids": [[1, 3], [2, 4]]}, {}),
        ({"forced_decoder_ids": [[1, None], [2, 4]]}, {}),
        ({"forced_decoder_ids": [[1, 2], [2, 4]]}, {"language": "german"}),
    ],
    ids=str,
)
def test_whispers_first_tokens(tmp_path, settings, call):
    """The tiny tokenizer takes them for letters, so they show in the text."""
    folder, sound = save_whisper(tmp_path), noise(1.5, 16_000)
    edit(folder / "generation_config.json", **settings)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    features = transformers.WhisperFeatureExtractor.from_pretrained(folder)(sound.waveform, return_tensors="pt")
    with torch.no_grad():
        ids = model.generate(**features, max_new_tokens=12, force_unique_generate_call=True, **call)[0, 1:]
    (found,) = unbuilt(folder)({"array": sound.waveform, "sampling_rate": 16_000}, max_new_tokens=12, **call)
    assert found.text == transformers.AutoTokenizer.from_pretrained(folder).decode(ids, skip_special_tokens=True)
    assert dataclasses.astuple(found.segments[0]) == (found.text, 0, 1.5)


def test_a_ranker_with_two_outputs_scores_their_difference(tmp_path, built):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification", num_labels=2)
    pair = {"text": "good", "text_pair": "the film"}
    rows = transformers.pipeline("text-classification", folder)(pair, top_k=None, function_to_apply="none")
    logits = {row["label"]: row["score"] for row in rows}
    (found,) = built(folder, task="text-ranking")([("good", "the film")])
    assert found.score == pytest.approx(logits["LABEL_1"] - logits["LABEL_0"], abs=1e-5)
