import pytest
import transformers
from tiny_kinds import NLI, save_nli
from tiny_models import command, save_bert

import onnxpress

TEXTS = ["the good film", "bad " * 200]
LABELS = ["good", "a bad film with a very long name", "{x}"]


def scores(prediction):
    return {label.label: label.score for label in prediction.labels}


@pytest.fixture(scope="module", params=[NLI, ("ENTAILMENT", "not_entailment")])
def built(request, tmp_path_factory):
    folder = save_nli(tmp_path_factory.mktemp("nli"), request.param)
    result = onnxpress.build(folder, tmp_path_factory.mktemp("out") / "nli", precision="fp32,int8", samples=16)
    return folder, result


def test_an_nli_model_is_a_zero_shot_classifier_that_passes(built):
    _, result = built
    assert (result.task, result.passed) == ("zero-shot-classification", True)
    assert result.library_checks and all(check.passed for check in result.library_checks), result.library
    assert onnxpress.verify(result.bundle).passed


@pytest.mark.parametrize(
    ("labels", "options"), [(LABELS, {}), (LABELS, {"multi_label": True, "hypothesis_template": "{} ?"}), (["a"], {})]
)
def test_scores_are_the_pipelines(built, labels, options):
    folder, result = built
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=80)
    expected = transformers.pipeline("zero-shot-classification", folder, tokenizer=tokenizer)(TEXTS, labels, **options)
    found = onnxpress.load(result.bundle, precision="fp32")(TEXTS, labels=labels, batch_size=2, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert scores(ours) == pytest.approx(dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=1e-5)
    assert [prediction.truncated for prediction in found] == [False, True]


def test_a_pair_still_gets_the_classes_of_nli(built):
    folder, result = built
    rows = transformers.pipeline("text-classification", folder)({"text": "good", "text_pair": "bad"}, top_k=None)
    (found,) = onnxpress.load(result.bundle, precision="fp32")([("good", "bad")])
    assert scores(found) == pytest.approx({row["label"]: row["score"] for row in rows}, abs=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--labels", "a,a"], "given twice"),
        (["--hypothesis-template", "no place"], "needs one {}"),
        (["--labels", "x" * 90], "fills the model's 80 tokens"),
        (["--labels", "a,b", "--query", "c"], "premise"),
    ],
)
def test_bad_options_are_explained(built, capsys, words, message):
    done = command(capsys, "run", built[1].bundle, "text", *words)
    assert (done.status, message in " ".join(done.err.split())) == (2, True)


def test_a_classifier_without_entailment_is_refused(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification")
    with pytest.raises(onnxpress.OnnxpressError, match="no class called entailment"):
        onnxpress.build(folder, tmp_path / "out", task="zero-shot-classification")


def test_labelled_texts_get_the_accuracy_of_the_pipeline(built):
    folder, result = built
    texts, truth = [f"the {'good ' * n}film {n}" for n in range(20)], ["good", "bad", "film", "good"] * 5
    found = transformers.pipeline("zero-shot-classification", folder)(texts, ["bad", "film", "good"])
    expected = sum(item["labels"][0] == label for item, label in zip(found, truth, strict=True)) / 20
    data = [{"text": text, "label": label} for text, label in zip(texts, truth, strict=True)]
    for models in ((folder, result.bundle / "onnx/model.onnx"), (result.bundle,)):
        score = onnxpress.verify(*models, data=data).comparisons[0].fidelity.score
        assert (score.samples, score.before) == (20, pytest.approx(expected))
