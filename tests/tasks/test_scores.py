"""Each task's own measure, and its score against labels, on answers small enough to mark by eye."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from onnxpress import OnnxpressError
from onnxpress.results import EXACT_DB
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.image import ImageTransform
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import TASKS, find_task
from onnxpress.runtime.tasks.scoring import spearman
from onnxpress.runtime.tensors import sqnr


def score(task, answers, labels=()):
    scorer = find_task(task).scorer
    return scorer.total(scorer.tally(answers, SimpleNamespace(labels=tuple(labels), is_regression=False)))


def words(*texts):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer.encode(*texts)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_agreement_is_1_with_itself_and_under_budget_with_noise(task):
    random, tokens = np.random.default_rng(0), words("a b", "c d e f")
    rows = dict.fromkeys(("multi-vector-embedding", "object-detection"), (6, 7))
    shape = {"question-answering": (6, 2), "token-classification": (6, 3), **rows}.get(task.name, 5)
    first, second = (
        [Answer(random.standard_normal(shape), Sample("a b", "c d e f"), tokens) for _ in range(30)] for _ in "ab"
    )
    assert task.metric.agreement(first, first) == pytest.approx(1)
    assert task.metric.agreement(first, second) < task.metric.least


def test_accuracy_takes_names_in_any_case_or_numbers():
    answers = [Answer(np.array([0, 1]), Sample(label=label)) for label in ("Yes", "1", "no", "0")]
    assert score("text-classification", answers, ["no", "yes"]) == 0.5
    with pytest.raises(OnnxpressError, match="'maybe'"):
        score("text-classification", [Answer(np.array([0, 1]), Sample(label="maybe"))], ["no", "yes"])


def test_entity_f1_needs_the_whole_span_and_its_type():
    labels, text = ["O", "B-PER", "I-PER", "B-LOC"], "Ada Lovelace saw Rome and Oslo"
    sample = Sample(text, tokens=tuple(text.split()), tags=("B-PER", "I-PER", "O", "B-LOC", "O", "B-LOC"))
    answer = Answer(np.eye(4)[[1, 0, 0, 3, 0, 0]], sample, words(text))
    assert score("token-classification", [answer], labels) == pytest.approx(2 * 1 / (2 + 3))


def test_mrr_ranks_within_each_query():
    rows = [("a", 3, "0"), ("a", 2, "1"), ("b", 1, "1"), ("b", 0, "0"), ("c", 9, "0"), ("c", 8, "0")]
    assert (
        score("text-ranking", [Answer(np.array([value]), Sample(query, label=label)) for query, value, label in rows])
        == 0.75
    )


def test_spearman_shares_ranks_between_ties():
    assert spearman(np.array([1, 2, 2, 9]), np.array([1, 3, 2, 4])) == pytest.approx(
        np.corrcoef([1, 2.5, 2.5, 4], [1, 3, 2, 4])[0, 1]
    )


def test_decibels_see_a_wrong_scale_a_wrong_shape_and_nan():
    ones = np.ones(4)
    assert sqnr([ones], [ones * 1.1]) == pytest.approx(20)
    assert sqnr([ones], [ones[:3]]) == sqnr([ones], [ones * np.nan]) == -EXACT_DB


@pytest.mark.parametrize("name", ["ViT", "Bit", "CLIP", "Siglip", "ConvNext", "DeiT", "MobileNetV2"])
@pytest.mark.parametrize("size", [(301, 223), (100, 333)])
def test_images_are_prepared_as_transformers_prepares_them(name, size):
    processor = getattr(transformers, f"{name}ImageProcessorPil")()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    expected = processor(image, return_tensors="np")["pixel_values"][0]
    np.testing.assert_allclose(
        ImageTransform(json.loads(processor.to_json_string())).encode(image), expected, atol=1e-5
    )


def test_independent_labels_agree_only_if_every_one_does():
    first, second = ([Answer(np.array([5, other]), Sample(), independent=True)] for other in (1, -1))
    assert find_task("text-classification").metric.agreement(first, second) == 0


@pytest.mark.parametrize("crop", [{"do_center_crop": True, "crop_size": 24}, {"crop_pct": 0.875}])
def test_an_older_config_with_one_number_means_the_short_edge(crop):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 90, 3), np.uint8))
    old, new = (ImageTransform({"size": size, **crop}).encode(image) for size in (24, {"shortest_edge": 24}))
    np.testing.assert_array_equal(old, new)
