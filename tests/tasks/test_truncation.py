"""Long texts get the tokens that the `tokenizers` library gives them, without the memory that it takes."""

import functools
import random
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processors import processor_of
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from onnxpress.data.built_in import built_in_samples
from onnxpress.runtime.processors import tokenization as text_module
from onnxpress.runtime.processors import truncation
from onnxpress.runtime.processors.tokenization import TextSettings, TextTokenizer
from onnxpress.runtime.sample import Kind, Sample

CORPUS = [sample.text for sample in built_in_samples(Kind.TEXT).samples]
WORDS = [*" ".join(CORPUS).split()[:500], "</s>", "  ", "\n\n", "e\u0301", "😀", "日本語", "x" * 150, " " * 300]
FAMILIES = ("bert", "roberta", "unigram", "llama", "plain")
FIELDS = ("ids", "offsets", "type_ids", "word_ids", "sequence_ids", "special_tokens_mask", "attention_mask")


@functools.cache
def tokenizer_json(family):
    options = {"vocab_size": 900, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    if family == "bert":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    elif family == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    elif family == "llama":  # the whole text is one word
        tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if family == "roberta":
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False)
    elif family in ("unigram", "llama"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 1)]
        )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def texts(most):
    return st.builds(words, st.integers(0, 40) | st.integers(0, most) | st.just(most), st.integers(0, 99))


def seen(tokens):
    return [getattr(tokens, field) for field in FIELDS], bool(tokens.overflowing)


def library(family, limit):
    tokenizer = Tokenizer.from_str(tokenizer_json(family))
    tokenizer.enable_truncation(limit)
    return tokenizer


@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(texts(600), st.none() | texts(600), st.integers(60, 131))
def test_tokens_and_offsets_are_the_librarys(family, text, pair, limit):
    with pytest.MonkeyPatch.context() as patch:  # so that texts short enough for the library cross every bound
        patch.setattr(truncation, "WINDOW", 1500)
        patch.setattr(truncation, "LONGEST_WORD", 1100)
        encoder = TextTokenizer(tokenizer_json(family), TextSettings(limit, chat_template="{{ messages[0].content }}"))
        assert seen(encoder.tokenize(text, pair)) == seen(library(family, limit).encode(text, pair))
        chat = encoder.tokenize_chat([{"role": "user", "content": text}])
        assert seen(chat) == seen(library(family, limit).encode(text, add_special_tokens=False))


@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(texts(600), st.none() | texts(600), st.integers(60, 131))
def test_tokens_cut_from_the_left_are_the_librarys(family, text, pair, limit):
    theirs = library(family, limit)
    theirs.enable_truncation(limit, direction="left")
    ours = TextTokenizer(tokenizer_json(family), TextSettings(limit, truncate_left=True))
    assert ours.tokenize(text, pair).ids == theirs.encode(text, pair).ids


@pytest.mark.parametrize("family", FAMILIES)
def test_every_split_of_a_small_limit_is_the_librarys(family):
    for limit in (9, 10):
        encoder, theirs = TextTokenizer(tokenizer_json(family), TextSettings(limit)), library(family, limit)
        for first, second in (("a " * one, "a " * other) for one in range(15) for other in range(15)):
            assert seen(encoder.tokenize(first, second)) == seen(theirs.encode(first, second))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_keeps_its_words_and_the_start_of_each_text(family):
    encoder = TextTokenizer(tokenizer_json(family), TextSettings(64, prompt="Q: {query} D: {document} Yes or no?"))
    tokens = encoder.tokenize("the cat " * 9000, "a dog " * 9000)
    spelled = "".join(character for character in "".join(tokens.tokens).lower() if character.isascii()).replace("#", "")
    assert (60 <= len(tokens) <= 64, bool(tokens.overflowing)) == (True, True)
    assert "thecatthecat" in spelled
    assert "adogadog" in spelled
    assert spelled.endswith("orno?")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["text", "pair", "prompt", "generation", "chat", "zero-shot"])
def test_the_library_never_gets_more_of_a_longer_text(family, way, monkeypatch):
    """Its memory is in proportion to what it is given, and to the overflow that it returns."""
    sizes = []

    class Watched(types.SimpleNamespace):
        def encode(self, text):
            sizes.append(len(text))
            return self.real.encode(text)

        def __getattr__(self, name):
            return getattr(self.real, name)

    monkeypatch.setattr(truncation, "LONGEST_WORD", 4000)
    monkeypatch.setattr(text_module, "parse_tokenizer", lambda stored: Watched(real=Tokenizer.from_str(stored)))
    stored, text = tokenizer_json(family), "the cat sat " * 6000
    options = TextSettings(
        32, prompt="{query}: {document}" if way == "prompt" else None, chat_template="<s>{{ messages[0].content }}"
    )
    encoder = TextTokenizer(stored, options)
    if way == "zero-shot":
        assert processor_of("zero-shot-image-classification", options, stored).dummy_feed(1, (text,))[
            "input_ids"
        ].shape == (1, 32)
    elif way in ("generation", "chat"):
        assert processor_of("text-generation", options, stored).is_truncated(
            Sample(text, messages=({"role": "user", "content": text},) if way == "chat" else None)
        )
    else:
        assert 0 < len(encoder.tokenize(text, None if way == "text" else text).overflowing) < 20
    assert 0 < max(sizes) < 20_000
