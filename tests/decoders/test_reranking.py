"""Language models as rankers and embedders."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import command, save_byte_tokenizer, save_decoder
from tokenizers import Tokenizer

import onnxpress
from onnxpress.export.checkpoints.prompts import find_scoring
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.processors.prompt import PairPrompt
from onnxpress.runtime.session import Session

TEMPLATE = "Q: {query}\nD: {document}\nRelevant?"
DOCUMENTS = ["Paris is in France.", "no", "Bees make honey, and keep it in combs of wax."]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    options = {"prompt": TEMPLATE, "score_tokens": "yes,no", "score_temperature": 2, "samples": 16}
    return onnxpress.build(
        checkpoint, tmp_path_factory.mktemp("out"), precision="fp32,int8", min_agreement=0.8, **options
    )


def yes_less_no(checkpoint, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    with torch.no_grad():
        logits = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in texts]
    return np.array([float(row[yes] - row[no]) for row in logits])


def test_the_graph_takes_the_fast_path_and_keeps_two_rows_of_the_vocabulary(built):
    counts = {report.name: report.count for report in built.rewrites}
    assert built.passed and built.task == "text-ranking"
    assert (counts["grouped heads"], counts["rotary embeddings"], counts["causal attention"]) == (2, 4, 1)
    assert counts["matmuls run without padding"] and counts["matmuls cut to the rows that are read"]
    described = onnxpress.inspect(built.bundle, precision="fp32")
    assert [port.name for port in described.inputs] == ["input_ids", "attention_mask"]
    assert [(port.name, port.shape) for port in described.outputs] == [("logits", ("batch_size", 1))]
    assert sum(263 in weight.shape for weight in built.files[0].weights) == 1  # the table of embeddings alone


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_match_pytorch_under_either_padding(built, checkpoint, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side=side)
    logits = Session(built.bundle / "onnx/model.onnx")(dict(tokenizer(DOCUMENTS, padding=True, return_tensors="np")))
    np.testing.assert_allclose(logits["logits"][:, 0], yes_less_no(checkpoint, DOCUMENTS), atol=1e-4)


def test_run_ranks_raw_documents_with_the_stored_prompt_and_scaling(built, checkpoint):
    scores = [item.score for item in onnxpress.run(built.bundle, DOCUMENTS, query="Paris?", precision="fp32")]
    logits = yes_less_no(checkpoint, [TEMPLATE.format(query="Paris?", document=text) for text in DOCUMENTS])
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits / 2)), atol=1e-4)
    assert onnxpress.run(built.bundle, "word " * 500, query="Paris?")[0].truncated
    assert onnxpress.verify(built.bundle).passed


def test_verify_reads_the_original_with_the_bundles_prompt(built, checkpoint):
    result = onnxpress.verify(checkpoint, built.bundle, samples=8, min_agreement=0.5)
    assert result.comparisons[0].fidelity.db > 90


@settings(max_examples=60, deadline=None)
@given(st.text(max_size=80), st.text(max_size=200), st.integers(24, 120))
def test_truncation_keeps_the_prompts_own_words(checkpoint, query, document, most):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokens = PairPrompt(TEMPLATE, tokenizer, most).tokenize(query, document)
    text, whole = tokenizer.decode(tokens.ids, skip_special_tokens=False), f"Q: {query}\nD: {document}\nRelevant?"
    assert len(tokens) <= most and text.startswith("Q: ") and "\nD: " in text and text.endswith("\nRelevant?")
    assert bool(tokens.overflowing) == (text != whole) == (len(tokenizer.encode(whole)) > most)


def test_a_query_that_holds_a_placeholder_stays_text(checkpoint):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokens = PairPrompt(TEMPLATE, tokenizer, 100).tokenize("{document}", "{query}")
    assert tokenizer.decode(tokens.ids) == "Q: {document}\nD: {query}\nRelevant?"


def test_presets_bring_their_tokens_and_scaling(tmp_path):
    save_byte_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    zerank = find_scoring(SourceOptions("x", prompt="zerank"), tokenizer)
    assert zerank.prompt == "<|im_start|>system\n{query}<|im_end|>\n<|im_start|>user\n{document}<|im_end|>\n<|im_start|>assistant\n"  # noqa: E501  # fmt: skip
    assert (tokenizer.decode(zerank.token_ids), zerank.temperature) == ("Yes", 5)
    qwen = find_scoring(SourceOptions("Qwen/Qwen3-Reranker-0.6B"), tokenizer)
    assert qwen.prompt.endswith("</think>\n\n") and tokenizer.decode(qwen.token_ids) == "yesno"
    assert "qwen3-reranker" in qwen.notes[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--task", "text-ranking"], "--score-tokens"),
        (["--score-tokens", "maybe,no"], "'maybe' is not one token"),
        (["--score-tokens", "yes,no,a"], "difference of two"),
        (["--score-tokens", "yes", "--prompt", "Only {query}"], "once each"),
        (["--score-tokens", "yes", "--prompt", "{query}{document}" + "x" * 500], "fills the model's 400 tokens"),
        (["--score-tokens", "yes", "--prompt", "x" * 300], "once each"),
        (["--score-tokens", "yes", "--score-temperature", "0"], "above 0"),
        (["--score-tokens", "yes", "--task", "feature-extraction"], "--task text-ranking"),
    ],
)
def test_bad_scoring_options_are_refused(capsys, checkpoint, tmp_path, options, cause):
    finished = command(capsys, "build", checkpoint, "-o", tmp_path / "out", *options)
    assert finished.status == 2 and cause in finished.err and not (tmp_path / "out").exists()


def test_a_decoder_embeds_by_its_last_token_wherever_the_padding_is(tmp_path):
    folder = save_decoder(tmp_path / "gpt2", "gpt2", num_hidden_layers=1)  # its positions are absolute
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"padding_side": "left"}))
    result = onnxpress.build(folder, tmp_path / "out", task="feature-extraction", precision="fp32", samples=8)
    assert result.passed and "its last token" in result.notes[0]
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    for text, prediction in zip(DOCUMENTS, onnxpress.run(result.bundle, DOCUMENTS), strict=True):
        expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1].detach()
        np.testing.assert_allclose(prediction.vector, expected, atol=1e-4)
