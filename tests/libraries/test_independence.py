"""The comparison with a library shares none of our reading of the inputs, and the verdict claims only what it shows."""

import pytest
import transformers
from PIL import ImageOps
from tiny_models import SIZES, WORDS, command, save_bert, save_vit
from unbuilt_models import CLASSIFIER, edit

import onnxpress
from onnxpress.export import preprocessors
from onnxpress.runtime.media import images

QUICK = {"precision": "fp32", "samples": 4}


def failed(result):
    return [check.name for check in result.library_checks if check.passed is False]


def sentence_folder(folder):
    import sentence_transformers

    sentence_transformers.SentenceTransformer(str(save_bert(folder / "bert"))).save(str(folder / "m"))
    return folder / "m"


@pytest.mark.parametrize("positions", [48, 3000])
@pytest.mark.parametrize("head", [CLASSIFIER, "BertModel"])
def test_a_fault_in_our_length_limit_fails_the_build(tmp_path, monkeypatch, head, positions):
    monkeypatch.setattr(preprocessors, "position_limit", lambda model: 40)
    result = onnxpress.build(
        save_bert(tmp_path / "m", head, max_position_embeddings=positions), tmp_path / "b", **QUICK
    )
    assert result.passed is False and {"the length limit", "a long input"} <= set(failed(result))


def test_positions_that_a_model_reserves_are_no_fault(tmp_path, built):
    config = transformers.RobertaConfig(vocab_size=len(WORDS), max_position_embeddings=50, pad_token_id=0, **SIZES)
    transformers.RobertaForSequenceClassification(config).save_pretrained(folder := save_bert(tmp_path / "m"))
    edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert built(folder)("a " * 48)[0].truncated


def test_a_fault_in_our_image_decoding_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(
        images,
        "ImageOps",
        type("Unturned", (), {"exif_transpose": lambda image, in_place: image.paste(ImageOps.mirror(image))}),
    )
    result = onnxpress.build(save_vit(tmp_path / "m", "ViTForImageClassification"), tmp_path / "b", **QUICK)
    assert "turned, grey and palette images" in failed(result)


@pytest.mark.parametrize(
    ("words", "departs"),
    [
        (["--pooling", "cls"], True),
        (["--pooling", "mean"], False),
        (["--prompts", '{"topic": "film "}', "--prompt-name", "topic"], True),
        (["--prompts", '{"topic": "film "}'], False),
    ],
    ids=str,
)
def test_an_option_that_departs_from_the_checkpoint_claims_no_agreement(tmp_path, capsys, words, departs):
    done = command(capsys, "build", sentence_folder(tmp_path), "-o", tmp_path / "b", "--precision", "fp32", *words)
    for text in (done.out, (tmp_path / "b/report.html").read_text(), (tmp_path / "b/README.md").read_text()):
        assert ("NOT the checkpoint" in text) == departs
    assert ("agrees with" in done.out) != departs and done.status == 0


def test_a_library_that_cannot_load_the_model_claims_no_agreement(tmp_path, capsys, monkeypatch):
    # Transformers replaces its own module as it loads, so the exporter's reference to it is the one to patch.
    monkeypatch.setattr("onnxpress.export.libraries.pipelines.transformers.pipeline", None)
    done = command(capsys, "build", save_bert(tmp_path / "m", CLASSIFIER), "-o", tmp_path / "b", "--precision", "fp32")
    assert "NOT compared with a library" in done.out and "agrees with" not in done.out
