"""A quick part of the sweep, with one architecture of each kind. BERT and ViT are built by the pipeline's tests."""

import re
from pathlib import Path

import pytest

from benchmarks.architectures import catalogue
from benchmarks.architectures.outcome import Outcome, Share, Status, store, stored
from benchmarks.architectures.page import page
from benchmarks.architectures.trial import try_architecture
from benchmarks.architectures.worker import sweep
from onnxpress.runtime.fused.kernels.compiler import why_unavailable

# How many attentions each has, and the architectures that differ from it in little but their names.
KINDS = {
    "xlm-roberta": (2, "roberta"),
    "distilbert": (2, "bert"),
    "mpnet": (2,),
    "luke": (2,),
    "deberta-v2": (2,),
    "albert": (2, "electra"),
    "modernbert": (2,),
    "swin": (3,),
    "dinov2": (2, "vit", "deit"),
    "siglip": (2, "clip"),
    "resnet": (0,),
    "convnext": (0,),
    "mobilenet_v2": (0,),
}


@pytest.mark.parametrize("name", KINDS)
def test_it_builds_and_takes_the_fast_path(name, tmp_path):
    outcome = try_architecture(name, tmp_path)
    assert (outcome.status, outcome.reason, outcome.backed_off) == (Status.BUILDS, "", ())
    assert outcome.attention.count == outcome.attention.candidates == KINDS[name][0]
    assert outcome.fused.count == KINDS[name][0] or why_unavailable(), outcome.fused.reason
    assert outcome.padding.count == outcome.padding.candidates
    assert bool(outcome.padding.count) != catalogue.find(name).sees


@pytest.mark.parametrize(
    ("name", "words"), [("big_bird", '"attention_type": "original_full"'), ("siglip2", "gives patches")]
)
def test_what_no_graph_can_follow_is_refused(name, words, tmp_path):
    outcome = try_architecture(name, tmp_path)
    assert outcome.status is Status.REFUSED
    assert words in outcome.reason
    assert not (tmp_path / "bundle").exists()


def test_the_manual_says_that_the_best_known_ones_build():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    known = {name for kind, (_, *alike) in KINDS.items() for name in (kind, *alike)}
    assert known <= {*re.findall(r"^\| `([\w-]+)` \| yes \|", manual, re.MULTILINE)} & {*catalogue.names()}


def test_the_hard_ones_are_not_left_out():
    assert not any(catalogue.find(name).left_out for name in ("longformer", "funnel", "fnet", "reformer", "yolos"))
    assert all(catalogue.find(name).left_out for name in ("bart", "detr", "videomae", "llama4"))
    assert "llama" not in catalogue.names()


def test_running_out_of_time_costs_one_result():
    outcomes = list(sweep(["bert", "vit"], seconds=0))
    assert [(item.name, item.status, item.is_fault) for item in outcomes] == [
        (name, Status.CRASHED, True) for name in ("bert", "vit")
    ]


def test_the_page_counts_failures_and_not_what_is_left_out(tmp_path):
    outcomes = [
        Outcome("a", Status.BUILDS, "fill-mask", attention=Share(2, 2), padding=Share(1, 3, "it leaks"), notes=("N.",)),
        Outcome("b", Status.REFUSED, "image-classification", "Too odd."),
        Outcome("c", Status.LEFT_OUT, "fill-mask", "takes video"),
    ]
    for outcome in outcomes:
        store(outcome, tmp_path)
    text = page([stored(outcome.name, tmp_path) for outcome in outcomes])
    assert "1 of 2 build" in text
    assert "| `a` | yes | 2 of 2 | 1 of 3 | - | N. Padding: it leaks. |" in text
    assert "| `b` | no, refused |  |  | Too odd. |" in text
    assert "| takes video | `c` |" in text
