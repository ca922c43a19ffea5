"""A bundle appears whole or not at all, and nobody else's files are touched."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from tiny_models import random_chain, snapshot

import onnxpress
from onnxpress.bundle.staging import staged


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    root = tmp_path_factory.mktemp("bundles")
    model = random_chain(root / "m/model.onnx")
    return [onnxpress.build(model, root / precision, precision=precision).bundle for precision in ("int8", "fp32")]


@pytest.fixture
def old(bundles, tmp_path):
    return shutil.copytree(bundles[0], tmp_path / "out")


def publish(bundle, output):
    with staged(output) as stage:
        shutil.copytree(bundle, stage.bundle, dirs_exist_ok=True)


def test_a_new_bundle_replaces_the_old_and_leaves_git_alone(bundles, old):
    (old / ".git").mkdir()
    (old / ".git/HEAD").write_text("mine")
    publish(bundles[1], old)
    assert snapshot(old) == snapshot(bundles[1]) | {Path(".git/HEAD"): b"mine"}


@pytest.mark.parametrize("name", ["notes.txt", "onnx/mine.onnx", "README.md", ".env"])
def test_a_folder_with_someone_elses_work_is_refused(bundles, old, name):
    (old / name).write_text("mine")
    before = snapshot(old)
    with pytest.raises(onnxpress.OnnxpressError, match=name):
        publish(bundles[1], old)
    assert snapshot(old) == before


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_build_that_stops_leaves_the_old_bundle(bundles, old, fault):
    with pytest.raises((KeyboardInterrupt, onnxpress.OnnxpressError)), staged(old) as stage:
        (stage.bundle / "config.json").write_text("half")
        raise fault
    assert snapshot(old) == snapshot(bundles[0])
    assert not list(old.glob(".onnxpress*"))


def test_death_at_any_step_of_publishing_leaves_one_whole_bundle(bundles, tmp_path):
    outcomes = set()
    for steps in range(24):
        output, left = shutil.copytree(bundles[0], tmp_path / str(steps)), iter(range(steps))

        def mortal(operation, left=left):
            def run(*arguments, **options):
                if next(left, None) is None:
                    raise SystemExit
                return operation(*arguments, **options)

            return run

        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(Path, name, mortal(getattr(Path, name)))
            try:
                publish(bundles[1], output)
            except SystemExit:
                outcomes.add("died")
        assert onnxpress.verify(output).passed
        outcomes.add([snapshot(bundle) for bundle in bundles].index(snapshot(output)))
    assert outcomes == {"died", 0, 1}


def test_a_dead_builds_litter_is_cleared_and_a_live_build_is_respected(bundles, old):
    (old / ".onnxpress-999999999-dead/bundle").mkdir(parents=True)
    with staged(old) as stage:
        assert not (old / ".onnxpress-999999999-dead").exists()
        with pytest.raises(onnxpress.OnnxpressError, match=f"process {os.getpid()}"):
            publish(bundles[1], old)
        shutil.copytree(bundles[0], stage.bundle, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("change", "mentions"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"hashes": {"../outside": ""}}, "outside the bundle"),
        ({"models": 3}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(old, change, mentions):
    (old / "onnxpress.json").write_text(json.dumps(json.loads((old / "onnxpress.json").read_text()) | change))
    with pytest.raises(onnxpress.OnnxpressError, match=mentions):
        onnxpress.load(old)
