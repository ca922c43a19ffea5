"""Originals whose answers depend on padding, and models without the usual table of tokens."""

import sys

import numpy as np
import pytest
import torch
import transformers
from rewrite_kit import text_feed
from tiny_models import save_bert

import onnxpress
from benchmarks.architectures.outcome import Status
from benchmarks.architectures.shrinking import small_config
from benchmarks.architectures.trial import try_architecture
from onnxpress.evaluation.checks import make_trial
from onnxpress.evaluation.trials import with_an_answer
from onnxpress.export.checkpoints.quirks import id_limit, symbolic_len

LEFT = text_feed("1111", "0011", "0100")


def test_a_trial_that_the_original_answers_stays_as_it_is():
    def original(feed):
        return {"pooled": feed["input_ids"][:, 0] + feed["attention_mask"].sum(1), "tokens": feed["input_ids"]}

    trial = make_trial("left", LEFT, original)
    assert with_an_answer(trial, original) is trial


def test_an_answer_made_of_padding_is_not_asked_for():
    def original(feed):
        return {"pooled": np.where(feed["attention_mask"][:, 0], 1.0, feed["input_ids"].mean(1))}

    trial = with_an_answer(make_trial("left", LEFT, original), original)
    assert trial.name == "left, first token real"
    assert trial.feed["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 0]]
    assert trial.feed["input_ids"][:, 0].all()
    assert LEFT["attention_mask"][1, 0] == 0


def test_a_model_that_mixes_padding_in_builds_and_says_so(tmp_path):
    outcome = try_architecture("fnet", tmp_path)
    assert (outcome.status, outcome.padding.count) == (Status.BUILDS, 0)
    assert any("depend on padding too" in note for note in outcome.notes)


@pytest.mark.parametrize(("name", "limit"), [("bert", 50), ("ibert", 50), ("canine", 0x110000)])
def test_the_highest_token_id(name, limit):
    assert id_limit(transformers.AutoModel.from_config(small_config(name, {"vocab_size": 50}))) == limit


def test_len_gives_a_shape_only_while_tracing():
    model = transformers.AutoModel.from_config(small_config("bert", {"vocab_size": 50}))
    scope = vars(sys.modules[type(model).__module__])

    class Tensor(torch.Tensor):
        shape = ("free",)

    with symbolic_len(model):
        assert (scope["len"](Tensor(3)), scope["len"]([1, 2])) == ("free", 2)
    assert "len" not in scope


def test_a_checkpoint_that_branches_on_its_length_is_checked_on_the_other_side(tmp_path, monkeypatch):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification")
    pooler = transformers.models.bert.modeling_bert.BertPooler
    plain = pooler.forward
    # No usual check has this length.
    monkeypatch.setattr(pooler, "forward", lambda self, x: -plain(self, x) if x.shape[1] == 30 else plain(self, x))
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32", samples=8)
    (failed,) = (check for check in result.checks if not check.passed)
    assert (result.passed, failed.name) == (False, "3 x 30")
    assert "Python branch" in failed.note
