"""Adapters against PEFT's own unmerged models."""

import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import save_bert, save_decoder, save_t5
from unbuilt_models import CLASSIFIER, assert_classifies_alike, edit, unbuilt

import onnxpress
from onnxpress.export.checkpoints import adapters
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.sample import Sample


def save_adapter(folder, head="BertModel", **config):
    base = save_bert(folder / "base", head, **config)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, init_lora_weights=False))
    tuned.save_pretrained(folder / "lora")
    return folder / "lora", transformers.pipeline("text-classification", tuned.eval(), tokenizer=str(base))


def test_an_adapter_brings_its_own_head_to_a_bare_base(tmp_path, built):
    adapter, pipeline = save_adapter(tmp_path)
    assert_classifies_alike(built(adapter), pipeline)


def test_an_adapter_beside_its_base(tmp_path):
    adapter, pipeline = save_adapter(tmp_path, CLASSIFIER, num_labels=3)
    shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    assert_classifies_alike(unbuilt(adapter), pipeline)


def test_an_adapter_whose_weights_find_no_place_is_refused(tmp_path):
    weights = save_adapter(tmp_path)[0] / "adapter_model.safetensors"
    stored = safetensors.torch.load(weights.read_bytes())
    safetensors.torch.save_file({name.replace(".bert.", "."): tensor for name, tensor in stored.items()}, weights)
    with pytest.raises(onnxpress.OnnxpressError, match="does not fit"):
        unbuilt(weights.parent)


def test_an_adapter_whose_base_lacks_a_layer_is_refused(tmp_path):
    with pytest.raises(onnxpress.OnnxpressError, match=r"no weights for bert\.pooler"):
        unbuilt(save_adapter(tmp_path, "BertForMaskedLM")[0])


def trained(folder, model, tokenizer=None, **settings):
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    for part in filter(None, (tuned, tokenizer)):
        part.save_pretrained(folder)
    return tuned.eval()


def assert_same_logits(folder, tuned, tokenizer, text):
    source, tokens = open_source(SourceOptions(str(folder))), tokenizer(text, return_tensors="pt")
    start = {"decoder_input_ids": torch.tensor([[0]])} if tuned.config.is_encoder_decoder else {}
    expected = tuned(input_ids=tokens["input_ids"], **start).logits[0, -1].detach()
    (answer,) = source.processor.answers(source.run, [Sample(text)])
    np.testing.assert_allclose(answer.values[-1], expected - expected.mean(), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [70, 71]},
        {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("added", [0, 2, 9])
def test_a_tied_table_changes_only_where_the_adapter_changes_it(tmp_path, settings, added):
    """Nine new rows are more than the tokenizer has new tokens, as when a table is padded to a multiple."""
    base = save_decoder(tmp_path / "base")
    model, tokenizer = (
        k.from_pretrained(base) for k in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    if added:
        model.resize_token_embeddings(len(tokenizer) + added)
        tokenizer.add_tokens(["tromso", "bergen"])
    tuned = trained(tmp_path / "lora", model, tokenizer, task_type="CAUSAL_LM", **settings)
    assert_same_logits(tmp_path / "lora", tuned, tokenizer, "fed in bergen")


def test_an_encoder_decoders_tied_head(tmp_path):
    base = save_t5(tmp_path / "base")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    tuned = trained(tmp_path / "lora", model, task_type="SEQ_2_SEQ_LM", target_modules=["q", "lm_head"])
    assert_same_logits(tmp_path / "lora", tuned, transformers.AutoTokenizer.from_pretrained(base), "yes")


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_trained_biases(tmp_path, bias):
    base = save_bert(tmp_path / "base", CLASSIFIER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    tuned = trained(tmp_path / "lora", model, task_type="SEQ_CLS", bias=bias)
    pipeline = transformers.pipeline("text-classification", tuned, tokenizer=str(base))
    assert_classifies_alike(unbuilt(tmp_path / "lora"), pipeline)


def chat_adapter(folder):
    base = save_decoder(folder / "base")
    model, tokenizer = (
        k.from_pretrained(base) for k in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    trained(folder / "lora", model, tokenizer, task_type="CAUSAL_LM", target_modules=["v_proj"])
    return folder / "lora"


def test_the_adapters_chat_template_beats_the_bases(tmp_path, built):
    (chat_adapter(tmp_path) / "chat_template.jinja").unlink()
    edit(tmp_path / "lora/tokenizer_config.json", chat_template="Q: {{ messages[0].content }} A:")
    model = built(tmp_path / "lora")
    assert model("no", chat=True, max_new_tokens=5) == model("Q: no A:", max_new_tokens=5)


def sentence_adapter(folder, saved_by):
    import sentence_transformers

    sentence_transformers.SentenceTransformer(str(save_bert(folder / "bert"))).save(str(folder / "base"))
    if saved_by == "peft":
        trained(
            folder / "lora", transformers.AutoModel.from_pretrained(folder / "base"), task_type="FEATURE_EXTRACTION"
        )
    else:
        model = sentence_transformers.SentenceTransformer(str(folder / "base"))
        model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
        model.save(str(folder / "lora"))
    return folder / "lora"


def ranker_adapter(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(save_bert(folder / "base"), num_labels=1)
    trained(folder / "lora", model, task_type="SEQ_CLS")
    return folder / "lora"


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: save_adapter(folder)[0],
        chat_adapter,
        ranker_adapter,
        lambda folder: sentence_adapter(folder, "peft"),
        lambda folder: sentence_adapter(folder, "sentence-transformers"),
    ],
    ids=["classifier", "generator", "ranker", "embedder by PEFT", "embedder"],
)
def test_a_fault_in_our_merge_fails_the_build(tmp_path, monkeypatch, built, save):
    adapter, merged = save(tmp_path), adapters._merged
    built(adapter)

    def a_little_wrong(checkpoint, model, stored):
        return merged(checkpoint, model, {name: 0.9 * x if "lora_B" in name else x for name, x in stored.items()})

    monkeypatch.setattr(adapters, "_merged", a_little_wrong)
    result = onnxpress.build(adapter, tmp_path / "wrong", precision="fp32", samples=4)
    assert result.files[0].passed and result.passed is False


def test_a_merge_that_no_library_vouches_for_does_not_pass(tmp_path, monkeypatch):
    adapter = save_adapter(tmp_path)[0]
    monkeypatch.delattr(peft.PeftModel, "from_pretrained")
    result = onnxpress.build(adapter, tmp_path / "out", precision="fp32", samples=4)
    assert result.passed is False and result.library_checks[0].name == "the adapter's merge"
