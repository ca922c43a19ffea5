"""`verify A B` runs each side from raw inputs, with its own settings."""

import shutil

import pytest
import sentence_transformers
from sentence_transformers.sentence_transformer import modules
from tiny_models import WORDS, command, save_bert, save_decoder
from unbuilt_models import CLASSIFIER, edit

import onnxpress

TEXTS = [f"the {word} film {number}" for number in range(8) for word in ("good", "bad")]


def save_embedder(folder, pooling="mean", normalizes=True, length=48, **settings):
    parts = [modules.Transformer(str(save_bert(folder / "bert")), max_seq_length=length), modules.Pooling(64, pooling)]
    parts += [modules.Normalize()] if normalizes else []
    sentence_transformers.SentenceTransformer(modules=parts, **settings).save(str(folder / "m"))
    return folder / "m"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return onnxpress.build(save_embedder(folder), folder / "bundle", precision="fp32", samples=4).bundle


def test_the_same_settings_pass_and_list_nothing(tmp_path, bundle):
    result = onnxpress.verify(save_embedder(tmp_path), bundle, data=TEXTS)
    assert result.passed and [item.differences for item in result.comparisons] == [()]


@pytest.mark.parametrize(
    ("settings", "listed"),
    [
        ({"pooling": "cls"}, "pooling"),
        ({"normalizes": False}, "modules after pooling"),
        ({"length": 12}, "length limit"),
        ({"prompts": {"query": "a b c ? "}, "default_prompt_name": "query"}, "default prompt"),
        ({"prompts": {"query": "a b c ? "}}, "prompt query"),
    ],
    ids=str,
)
def test_another_setting_fails_and_is_listed(tmp_path, capsys, bundle, settings, listed):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    done = command(capsys, "verify", save_embedder(tmp_path, **settings), bundle, "--data", tmp_path / "texts.txt")
    assert done.status == 1 and f"{listed} differs" in done.out


def test_another_vocabulary(tmp_path, bundle):
    import transformers

    words = [*WORDS[:5], *reversed(WORDS[5:])]
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(
        other := save_embedder(tmp_path)
    )
    result = onnxpress.verify(bundle, other, data=TEXTS)
    assert result.passed is False and "tokenizer" in [item.setting for item in result.comparisons[0].differences]


def test_a_bare_file_borrows_the_others_inputs_and_says_so(tmp_path, bundle):
    result = onnxpress.verify(bundle, shutil.copy(bundle / "onnx/model.onnx", tmp_path), data=TEXTS)
    assert result.passed and any("no tokenizer or preprocessor of its own" in note for note in result.notes)


@pytest.mark.parametrize(
    ("config", "passes"),
    [
        ({"id2label": {0: "yes", 1: "no"}}, False),
        ({"id2label": {0: "a", 1: "b"}}, True),
        ({"problem_type": "multi_label_classification"}, False),
    ],
    ids=str,
)
def test_classes_are_matched_by_name_and_scores_by_activation(tmp_path, config, passes):
    named = {"id2label": {0: "no", 1: "yes"}}
    left, right = (
        save_bert(tmp_path / "a", CLASSIFIER, **named),
        save_bert(tmp_path / "b", CLASSIFIER, **named | config),
    )
    assert onnxpress.verify(left, right, data=TEXTS).passed is passes


def test_other_generation_settings(tmp_path):
    edit(save_decoder(tmp_path / "b") / "generation_config.json", num_beams=2, _from_model_config=False)
    result = onnxpress.verify(save_decoder(tmp_path / "a"), tmp_path / "b", samples=2)
    assert result.comparisons[0].passed and [check.name for check in result.checks] == ["the same generation: beams"]
    assert result.passed is False
