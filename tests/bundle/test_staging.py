"""A bundle appears whole or not at all, and nobody else's files are touched."""

import errno
import json
import os
import shutil
import sys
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


def test_every_file_is_on_the_disk_before_the_old_bundle_is_touched(bundles, old, monkeypatch):
    synced = set()

    def note(descriptor):
        assert snapshot(bundles[0]).items() <= snapshot(old).items()
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    publish(bundles[1], old)
    assert {(old / name).stat().st_ino for name in snapshot(bundles[1])} <= synced


def test_a_damaged_manifest_stops_a_build_with_a_way_out_other_than_building_again(bundles, old):
    (old / "onnxpress.json").write_text("{")
    with pytest.raises(onnxpress.OnnxpressError, match="Empty the folder"):
        publish(bundles[1], old)


@pytest.mark.parametrize(
    ("change", "mentions"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"hashes": {"../outside": ""}}, "outside the bundle"),
        ({"models": 3}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(old, change, mentions):
    (old / "onnxpress.json").write_text(json.dumps(json.loads((old / "onnxpress.json").read_text()) | change))
    with pytest.raises(onnxpress.OnnxpressError, match=mentions):
        onnxpress.load(old)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_a_rebuilt_bundle_keeps_its_permissions(bundles, old):
    modes = {"report.html": 0o600, "README.md": 0o664, "onnxpress.json": 0o640}
    for name, mode in (modes | {"onnx/model_quantized.onnx": 0o400}).items():
        (old / name).chmod(mode)
    publish(bundles[1], old)
    modes["onnx/model.onnx"] = 0o400  # a new name, which follows the model that it replaces
    assert {name: (old / name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
@pytest.mark.parametrize("other_disk", [False, True])
def test_a_link_in_a_bundle_is_written_through(bundles, old, tmp_path, monkeypatch, other_disk):
    real, replace = (old / "report.html").rename(tmp_path / "served.html"), Path.replace
    real.chmod(0o640)
    (old / "report.html").symlink_to(real)

    def within_one_disk(new, place):
        if other_disk and new.is_relative_to(old) != place.is_relative_to(old):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(new, place)

    monkeypatch.setattr(Path, "replace", within_one_disk)
    publish(bundles[1], old)
    assert (old / "report.html").is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert snapshot(old) == snapshot(bundles[1])
    assert set(tmp_path.iterdir()) == {old, real}
