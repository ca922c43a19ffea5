"""A trimmed vocabulary, against the whole tokenizer and the model's own library."""

# ruff: noqa: RUF001 (the Greek and Cyrillic letters are meant)

import json
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_kinds import save_multi_vector, save_sparse
from tiny_models import SIZES, command, save_bert, save_decoder, snapshot
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.export.vocabulary.alphabets import find_alphabets
from onnxpress.export.vocabulary.tokenizer_json import kept_ids, renumbered
from onnxpress.export.vocabulary.trimming import with_trimmed_vocabulary

LATIN, GREEK, CYRILLIC, HAN = "abcdefghijklmnopqrstuvwxyzé", "αβγδεζηθ", "абвгдежз", "的一是不了人"
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def texts(letters, count=200):
    chance = random.Random(0)
    words = ["".join(chance.choices(letters, k=chance.randint(2, 5))) for _ in range(60)]
    return [" ".join(chance.choices(words, k=6)) + chance.choice(".,?1") for _ in range(count)]


def trained(kind):
    """Its special tokens are in the order of RoBERTa's, and a last one is added after all the others."""
    common = {"vocab_size": 900, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "Unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **common)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    elif kind == "WordPiece":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**common)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "BPE":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", continuing_subword_prefix="##", **common)
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    else:
        tokenizer = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **common)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.train_from_iterator(
        [text for letters in (LATIN, GREEK, CYRILLIC, HAN) for text in texts(letters)], trainer
    )
    tokenizer.add_special_tokens(["<end>"])
    ends = [("<s>", 0), ("<end>", tokenizer.token_to_id("<end>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <end>", "<s> $A <end> $B <end>", ends)
    tokenizer.enable_padding(pad_id=1, pad_token="<pad>")
    return tokenizer


KINDS = ("Unigram", "WordPiece", "BPE", "byte-level BPE")


@pytest.fixture(scope="module", params=KINDS)
def tokenizers(request):
    whole = trained(request.param)
    content = json.loads(whole.to_str())
    old_ids = sorted(kept_ids(content, find_alphabets([LATIN, "αβ"], "")))
    trimmed = Tokenizer.from_str(json.dumps(renumbered(content, {old: new for new, old in enumerate(old_ids)})))
    assert trimmed.get_vocab_size() == len(old_ids) < 0.85 * whole.get_vocab_size()
    return whole, trimmed, old_ids


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(texts(LATIN, 20) + texts(GREEK, 20)) | st.text(f"{LATIN}{GREEK}ωZ 1.€😀"), max_size=4))
def test_any_text_in_the_alphabets_gets_the_same_tokens(tokenizers, parts):
    whole, trimmed, old_ids = tokenizers
    assert [old_ids[id] for id in trimmed.encode("".join(parts)).ids] == whole.encode("".join(parts)).ids


def test_other_alphabets_are_still_read_a_character_at_a_time(tokenizers):
    whole, trimmed, _ = tokenizers
    (text,) = texts(CYRILLIC, 1)
    assert "<unk>" not in trimmed.encode(text).tokens
    assert len(trimmed.encode(text)) > len(whole.encode(text))


def test_which_alphabets_are_kept():
    found = find_alphabets([*["word " * 100] * 100, "é" * 5, "ä", "ж" * 50, "α" * 30], "中")
    assert (found.names, found.too_rare) == (("Cyrillic", "Han", "Latin", "é"), ("Greek", "ä"))
    assert found.spells("ÉZЯ文, 1€") and not found.spells("ä") and not found.spells("ω")
    assert "Greek" in find_alphabets([*["word " * 100] * 100, *"αβγ"], "").names  # few letters, but in 3% of the texts


def save_model(folder, kind, family="Roberta", head="Model", **config):
    """RoBERTa compares its ids with the padding's, and BART looks for its end token and shares its table."""
    torch.manual_seed(0)
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained(kind), model_max_length=40, **names)
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 42}
    settings = getattr(transformers, f"{family}Config")(**(config or SIZES), **ids)
    getattr(transformers, f"{family}{head}")(settings).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trimmed_embedder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("trimmed") / "m", "Unigram")
    data = (text for text in [*texts(LATIN, 40), *texts(GREEK, 8)])
    return folder, onnxpress.build(
        folder, folder.parent / "out", precision="fp32,int8", data=data, trim_vocabulary=True
    )


def test_unseen_texts_get_the_originals_vectors_and_others_are_marked(trimmed_embedder, capsys, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder, result = trimmed_embedder
    assert result.passed and result.files[1].fused and "Greek, Latin, é" in " ".join(result.notes)
    (table,) = (weight for weight in result.files[0].weights if "word_embeddings" in weight.name)
    assert table.shape[0] < 0.8 * json.loads((folder / "config.json").read_bytes())["vocab_size"]
    unseen, foreign = [*texts(LATIN)[-3:], *texts(GREEK)[-2:], "e\u0301 ω"], [texts(HAN, 1)[0], "abc ж", "ä"]
    predictions = onnxpress.load(result.bundle, precision="fp32")([*unseen, *foreign])
    assert [item.other_alphabet for item in predictions] == [False] * 6 + [True] * 3
    theirs = SentenceTransformer(str(folder)).encode(unseen)
    np.testing.assert_allclose([item.vector for item in predictions[:6]], theirs, atol=1e-5)

    assert "outside the trimmed vocabulary" in command(capsys, "run", result.bundle, foreign[0]).out
    assert onnxpress.run(result.bundle, data=[*unseen, *foreign], output=tmp_path / "out.parquet").other_alphabet == 3
    assert onnxpress.verify(folder, result.bundle, data=unseen).passed


def test_a_trimmed_file_is_never_taken_for_a_whole_one(trimmed_embedder, tmp_path):
    bundle, foreign = trimmed_embedder[1].bundle, texts(CYRILLIC, 4)
    with pytest.raises(OnnxpressError, match="Name the original"):
        onnxpress.verify(bundle, data=foreign)
    again = onnxpress.build(bundle / "onnx/model.onnx", tmp_path / "a", precision="fp32", samples=8)
    assert onnxpress.run(again.bundle, foreign)[0].other_alphabet
    with pytest.raises(OnnxpressError, match="already trimmed"):
        onnxpress.build(bundle / "onnx/model.onnx", tmp_path / "b", data=foreign, trim_vocabulary=True)


def test_a_search_shows_what_trimming_costs_queries_in_a_rare_alphabet(trimmed_embedder, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpress.export.vocabulary.alphabets._LEAST_FOR_A_SCRIPT", 1)
    monkeypatch.setattr("onnxpress.export.vocabulary.alphabets._LEAST_OF_THE_TEXTS", 1)
    rows = [{"query": q, "document": d} for q, d in zip(texts(CYRILLIC, 60), texts(LATIN, 60), strict=True)]
    result = onnxpress.build(trimmed_embedder[0], tmp_path / "a", precision="fp32", data=rows, trim_vocabulary=True)
    outside = onnxpress.verify(trimmed_embedder[0], result.bundle, data=rows).comparisons[0].fidelity.retrieval
    assert result.passed is False and result.files[0].fidelity.retrieval.own.overlap == outside.own.overlap < 0.9


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("head", ["Model", "ForTokenClassification"])
def test_marked_samples_count_against_the_file(tmp_path, monkeypatch, head, is_streamed):
    if is_streamed:
        monkeypatch.setattr("onnxpress.pipeline.building.options.held_bytes", lambda memory: 0)
    monkeypatch.setattr("onnxpress.export.vocabulary.alphabets._LEAST_FOR_A_SCRIPT", 1)
    monkeypatch.setattr("onnxpress.export.vocabulary.alphabets._LEAST_OF_THE_TEXTS", 1)
    folder, data = save_model(tmp_path / "m", "Unigram", head=head), [*texts(LATIN, 30), *texts(CYRILLIC, 30)]
    result = onnxpress.build(folder, tmp_path / "a", precision="fp32", data=data, trim_vocabulary=True)
    assert any("were trimmed. What they lose" in note for note in result.notes)
    assert any("Nothing was calibrated" in note for note in result.notes) == is_streamed
    assert result.passed is False and 0.3 < result.files[0].fidelity.agreement < 0.97
    assert 0.3 < onnxpress.verify(folder, result.bundle, data=data).comparisons[0].fidelity.agreement < 0.97


def test_a_trimmed_builds_plan_replays_to_the_same_files(trimmed_embedder, tmp_path):
    (folder, first), data = trimmed_embedder, [*texts(LATIN, 40), *texts(GREEK, 8)]
    again = onnxpress.build(folder, tmp_path / "a", data=data, plan=first.bundle / "onnxpress.json")
    assert again.passed
    for name in ("tokenizer.json", "onnx/model.onnx", "onnx/model_quantized.onnx"):
        assert (again.bundle / name).read_bytes() == (first.bundle / name).read_bytes()


def test_an_adapter_is_trimmed_and_still_compared_with_peft(tmp_path):
    import peft

    base = transformers.AutoModel.from_pretrained(save_model(tmp_path / "m", "Unigram"))
    lora = peft.LoraConfig(target_modules=["query", "word_embeddings"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(folder := tmp_path / "adapter")
    result = onnxpress.build(folder, tmp_path / "a", precision="fp32", data=texts(LATIN, 16), trim_vocabulary=True)
    assert result.passed and any(check.db for check in result.library_checks)


def test_an_added_token_beyond_the_table_does_no_harm(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := save_model(tmp_path / "m", "Unigram"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.save_pretrained(folder)
    assert onnxpress.build(folder, tmp_path / "a", precision="fp32", data=texts(LATIN, 16), trim_vocabulary=True).passed


_BART = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 64))}


@pytest.mark.parametrize(
    ("kind", "family", "head", "config"),
    [
        ("WordPiece", "Bert", "ForTokenClassification", {}),
        ("byte-level BPE", "Bart", "ForSequenceClassification", {"d_model": 32, **_BART}),
    ],
)
def test_other_tasks_answer_as_without_trimming(tmp_path, kind, family, head, config):
    folder, unseen = save_model(tmp_path / "m", kind, family, head, **config), texts(LATIN)[-4:]
    options = {"precision": "fp32", "data": texts(LATIN, 16)}
    trimmed = onnxpress.build(folder, tmp_path / "a", trim_vocabulary=True, **options)
    assert trimmed.passed and any(check.db for check in trimmed.library_checks)
    assert onnxpress.verify(folder, trimmed.bundle, data=unseen).comparisons[0].fidelity.db > 80


@pytest.mark.parametrize("end", ["<s>", "<end>"])
def test_the_checks_texts_keep_the_end_token_that_a_classifier_reads(tmp_path, end):
    """The first of these has the id 0, and the second is renumbered."""
    folder = save_model(tmp_path / "m", "BPE", "Bart", "ForSequenceClassification", d_model=32, **_BART)
    config = json.loads((folder / "config.json").read_bytes())
    config["eos_token_id"] = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(end)
    (folder / "config.json").write_text(json.dumps(config))
    (bundle := tmp_path / "bundle").mkdir()
    trimmed = with_trimmed_vocabulary(open_source(SourceOptions(str(folder)), bundle), bundle, iter(texts(LATIN)))
    assert trimmed.inputs[0].last == Tokenizer.from_file(str(bundle / "tokenizer.json")).token_to_id(end)


def test_a_multi_vector_embedders_own_ids_are_renumbered(tmp_path):
    folder = save_multi_vector(tmp_path, {"skiplist_words": [",", "?"]})
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32", data=["a b"] * 2, trim_vocabulary=True)
    assert result.passed and onnxpress.run(result.bundle, "é ж")[0].other_alphabet


@pytest.mark.parametrize("save", [save_sparse, save_decoder, lambda folder: save_bert(folder, "BertForMaskedLM")])
def test_a_task_that_answers_with_tokens_is_refused(tmp_path, save):
    folder = save(tmp_path / "m")
    before = snapshot(tmp_path)
    with pytest.raises(OnnxpressError, match="answers with tokens"):
        onnxpress.build(folder, tmp_path / "out", data=["a"], trim_vocabulary=True)
    assert snapshot(tmp_path) == before


def test_a_large_table_gets_a_hint_and_a_small_one_none(tmp_path):
    narrow = {**SIZES, "num_hidden_layers": 1}
    for folder, hinted in ((save_model(tmp_path / "a", "BPE", **narrow), True), (save_bert(tmp_path / "b"), False)):
        notes = onnxpress.build(folder, tmp_path / "out", verify=False).notes
        assert any("--trim-vocabulary" in note for note in notes) == hinted


def test_a_tokenizer_as_older_libraries_saved_it_is_renumbered_in_every_file(tmp_path):
    folder = save_model(tmp_path / "m", "byte-level BPE")
    content, config = (json.loads((folder / f"tokenizer{name}.json").read_bytes()) for name in ("", "_config"))
    offsets = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    content["post_processor"] = {"type": "Sequence", "processors": [offsets, content["post_processor"]]}
    config["added_tokens_decoder"] = {
        token["id"]: dict(token.items() - {("id", token["id"])}) for token in content["added_tokens"]
    }
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    result = onnxpress.build(folder, tmp_path / "a", precision="fp32", data=texts(LATIN, 16), trim_vocabulary=True)
    whole, trimmed = (transformers.AutoTokenizer.from_pretrained(path) for path in (folder, result.bundle))
    assert result.passed and len(trimmed) < len(whole)
    for text in texts(LATIN, 5):
        assert trimmed.convert_ids_to_tokens(trimmed(text).input_ids) == whole(text).tokens()
