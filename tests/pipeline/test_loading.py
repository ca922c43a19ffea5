"""Which file `load` takes, and what `run` takes for a text."""

import dataclasses
import io
import json
import shutil
import sys

import pytest
from made_up_bundles import save_bundle
from PIL import Image
from released_bundles import KEPT
from tiny_models import command

import onnxpress
from onnxpress.call import Call
from onnxpress.runtime.manifest import read_manifest, write_manifest
from onnxpress.runtime.model import open_model
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.tensors import WrappedEngine


def judged(folder, verdicts):
    manifest = read_manifest(save_bundle(folder, "text"))
    models = {name: dataclasses.replace(manifest.models["fp32"], passed=passed) for name, passed in verdicts.items()}
    write_manifest(folder, dataclasses.replace(manifest, models=models))
    return folder


@pytest.mark.parametrize(
    ("verdicts", "taken"),
    [
        ({"fp32": True, "int4": True, "int8": True}, "int4"),
        ({"fp32": True, "int4": False, "int8": True}, "int8"),
        ({"int4": False, "fp32": True}, "fp32"),
        ({"int8": None, "fp32": True}, "fp32"),
        ({"int4": False, "fp32": None, "int8": None}, "int8"),
        ({"int4": False, "fp32": None}, "fp32"),
    ],
)
def test_load_takes_the_file_that_did_best(tmp_path, verdicts, taken):
    assert onnxpress.load(judged(tmp_path, verdicts)).precision == taken


def test_a_file_that_failed_must_be_named(tmp_path, capsys):
    bundle = judged(tmp_path, {"fp32": False, "int8": False})
    with pytest.raises(onnxpress.OnnxpressError, match="fell short"):
        onnxpress.load(bundle)
    refused = command(capsys, "run", bundle, "a cat")
    assert (refused.status, "--precision int8" in " ".join(refused.err.split())) == (2, True)
    assert command(capsys, "run", bundle, "a cat", "--precision", "int8").status == 0
    assert onnxpress.inspect(bundle).size > 0


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("a cat\n")
    (tmp_path / "notes").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "words", "way_out"),
    [
        ("text", ["texts.txt"], "- < texts.txt"),
        ("text", ["a dog", "./texts.txt"], "echo ./texts.txt |"),
        ("text", ["notes/"], "- < FILE"),
        ("generation", ["texts.txt"], "- < texts.txt"),
        ("pair", ["texts.txt", "--query", "who"], "- < texts.txt"),
        ("pair", ["a cat", "--query", "texts.txt"], "$(cat texts.txt)"),
    ],
)
def test_run_does_not_take_a_files_name_for_a_text(home, capsys, kind, words, way_out):
    finished = command(capsys, "run", save_bundle(home / "b", kind), *words)
    assert (finished.status, finished.out) == (2, "")
    assert way_out in " ".join(finished.err.split())


def test_a_name_is_a_text_in_python_and_on_standard_input(home, capsys, monkeypatch):
    bundle = save_bundle(home / "b", "text")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"texts.txt\n")))
    (piped,) = json.loads(command(capsys, "run", bundle, "-", "--json").out)
    named, content = (answer.labels[0].score for answer in onnxpress.run(bundle, ["texts.txt", "a cat"]))
    assert piped["labels"][0]["score"] == pytest.approx(onnxpress.run(bundle, "texts.txt")[0].labels[0].score)
    assert named != content


def test_other_arguments_are_taken_as_before(home, capsys):
    assert command(capsys, "run", save_bundle(home / "b", "text"), "notes", "gone.txt", "a " * 3000).status == 0
    Image.new("RGB", (9, 9)).save(home / "a.png")
    assert command(capsys, "run", save_bundle(home / "c", "image"), "a.png").status == 0


TAKING_TEXTS = [
    path.parent
    for path in sorted(KEPT.glob("format-3/*/onnxpress.json"))
    if find_task(read_manifest(path.parent).task).kind.is_text
]


@pytest.mark.parametrize("depends", [False, True])
@pytest.mark.parametrize("kept", TAKING_TEXTS, ids=lambda path: path.name)
def test_every_text_task_runs_one_text_at_a_time_if_its_rounding_depends_on_the_batch(kept, depends, tmp_path):
    manifest = read_manifest(shutil.copytree(kept, folder := tmp_path / "bundle"))
    models = {name: dataclasses.replace(model, depends_on_batch=depends) for name, model in manifest.models.items()}
    write_manifest(folder, dataclasses.replace(manifest, models=models))
    rows = []

    def counting(engine):
        def run(feed):
            rows.extend(len(feed[name]) for name in ("input_ids", "decoder_input_ids") if name in feed)
            return engine(feed)

        return WrappedEngine(engine.inputs, run)

    model = open_model(folder, None, (), 1, "onnxruntime", counting)
    options = json.loads(kept.with_suffix(".json").read_bytes())["call"]
    del options["inputs"]
    model.processor(model.run, ["good", "the good film"], Call(**options))
    assert (max(rows) == 1) is depends
