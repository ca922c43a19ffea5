"""A bundle of each released format, kept as it was written. These must always open: never write them again."""

import json
import shutil

import numpy as np
import pytest
from released_bundles import KEPT, assert_answers_as_it_did, assert_same, each_bundle
from tiny_models import command, random_chain, snapshot

import onnxpress
from onnxpress.runtime.fused.kernels.compiler import why_unavailable
from onnxpress.runtime.manifest import FORMAT_VERSION, MANIFEST


def test_every_format_so_far_has_its_bundles():
    versions = {json.loads(path.read_bytes())["format_version"] for path in KEPT.glob(f"*/*/{MANIFEST}")}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@each_bundle
def test_it_answers_as_it_did(kept):
    assert_answers_as_it_did(kept)


@each_bundle
def test_every_command_opens_it_whole_and_leaves_it_alone(kept, tmp_path):
    bundle = shutil.copytree(kept, tmp_path / "bundle")
    assert all(check.passed for check in onnxpress.verify(bundle).checks)
    assert onnxpress.inspect(bundle).outputs
    sent = onnxpress.push(bundle, "owner/name", with_report=True, dry_run=True).files
    assert set(sent) == {path.as_posix() for path in snapshot(bundle)}
    assert snapshot(bundle) == snapshot(kept)


@pytest.mark.skipif(bool(why_unavailable()), reason="no kernel runs on this machine")
@pytest.mark.parametrize("name", ["embedder", "images", "ranker", "pruned", "trimmed"])
def test_its_programs_still_run_in_the_fused_engine(name):
    assert onnxpress.load(KEPT / "format-3" / name).engine == "fused"


def test_a_pruned_bundle_is_among_them():
    assert json.loads((KEPT / "format-3/pruned" / MANIFEST).read_bytes())["models"]["int8"]["pruned"]


def test_its_plan_is_replayed_and_a_new_build_replaces_it(tmp_path):
    bundle = shutil.copytree(KEPT / "format-1/arrays", tmp_path / "bundle")
    feed = {"x": np.ones((1, 64))}
    (before,) = onnxpress.run(bundle, feed)
    onnxpress.build(random_chain(tmp_path / "in/chain.onnx"), bundle, plan=bundle)
    assert_same(onnxpress.run(bundle, feed)[0].outputs, before.outputs)


@pytest.mark.parametrize(
    "words",
    [
        ["run", "{newer}", "text"],
        ["verify", "{newer}"],
        ["verify", "{newer}", "{newer}/onnx/model_q4.onnx"],
        ["bench", "{newer}"],
        ["inspect", "{newer}"],
        ["serve", "{newer}"],
        ["push", "{newer}", "owner/name", "--dry-run"],
        ["build", "{file}", "-o", "{newer}"],
        ["build", "{file}", "-o", "{out}", "--plan", "{newer}"],
    ],
    ids=" ".join,
)
def test_a_newer_format_is_named_as_such_whatever_else_it_holds(words, tmp_path, capsys):
    newer = shutil.copytree(KEPT / "format-1/classifier", tmp_path / "newer")
    (newer / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION + 1, "models": "laid out anew"}))
    before = snapshot(newer)
    places = {"newer": newer, "file": random_chain(tmp_path / "in/model.onnx"), "out": tmp_path / "out"}
    finished = command(capsys, *(word.format(**places) for word in words))
    assert finished.status == 2
    assert f"format {FORMAT_VERSION + 1}" in finished.err
    assert "Upgrade onnxpress" in finished.err
    assert snapshot(newer) == before


def test_keys_that_a_later_version_adds_are_ignored(tmp_path):
    bundle = shutil.copytree(KEPT / "format-1/classifier", tmp_path / "bundle")
    manifest = json.loads((bundle / MANIFEST).read_bytes())
    for part in (manifest, manifest["text"], manifest["models"]["int8"]):
        part["added_later"] = 1
    (bundle / MANIFEST).write_text(json.dumps(manifest))
    assert onnxpress.run(bundle, "good") == onnxpress.run(KEPT / "format-1/classifier", "good")
