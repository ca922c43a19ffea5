"""A disk that is full or read-only, from any one write on."""

import builtins
import errno
import io
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from PIL import Image
from tiny_models import snapshot

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.bundle import staging
from onnxpress.runtime import publishing


def refuse_writes(patch, number, first=0):
    """From the one numbered `first`, every file that is opened for writing, and every new folder, fails."""
    steps = itertools.count()

    def guard(owner, name, writes):
        real = getattr(owner, name)

        def guarded(path, *arguments, **options):
            is_on_disk = not isinstance(path, int)  # a descriptor is open already, such as a pipe to a worker
            if is_on_disk and writes(path, *arguments, **options) and next(steps) >= first:
                raise OSError(number, os.strerror(number), os.fspath(path))
            return real(path, *arguments, **options)

        patch.setattr(owner, name, guarded)

    for owner in (io, builtins):
        guard(owner, "open", lambda path, mode="r", *rest, **options: bool(set(mode) & set("wxa+")))
    guard(os, "mkdir", lambda path, *rest, **options: not Path(path).exists())


def test_a_disk_that_fills_at_any_write(job):
    before = job.reset()
    for first in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            refuse_writes(patch, errno.ENOSPC, first)
            try:
                job.call()
                break
            except OnnxpressError as error:
                assert "Free some disk space" in str(error) and str(job.folder) in str(error)
        assert snapshot(job.folder) == before
        assert not list(job.folder.rglob(".*"))
    assert first >= 3


@pytest.mark.parametrize(("number", "way_out"), [(errno.EROFS, "Mount it"), (errno.EACCES, "permissions")])
def test_a_read_only_output(job, monkeypatch, number, way_out):
    before = job.reset()
    refuse_writes(monkeypatch, number)
    with pytest.raises(OnnxpressError, match=way_out):
        job.call()
    assert snapshot(job.folder) == before


def test_a_read_only_folder_inside_a_bundle_is_found_before_the_move(model, bundles, old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != old / "onnx")
    with pytest.raises(OnnxpressError, match="onnx is read-only"):
        onnxpress.build(model, old)
    assert snapshot(old) == snapshot(bundles[0])


def test_nothing_is_kept_in_the_temporary_folder_of_the_system(job, tmp_path, monkeypatch):
    before = job.reset()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    job.call()
    assert snapshot(job.folder) != before


WRITERS = {
    "tokenizers": lambda path: tokenizers.Tokenizer(tokenizers.models.BPE()).save(path),
    "Pillow": lambda path: Image.new("RGB", (8, 8)).save(path, "png"),
}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("library", WRITERS)
def test_a_full_disk_as_other_libraries_report_it(bundles, old, library):
    with pytest.raises(OnnxpressError, match="Free some disk space"), staging.staged(old) as stage:
        (stage.bundle / "file").symlink_to("/dev/full")
        WRITERS[library](str(stage.bundle / "file"))
    assert snapshot(old) == snapshot(bundles[0])


def test_a_refused_write_as_safetensors_reports_it(old):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OnnxpressError, match=r"Cannot write to .*too large"), staging.staged(old) as stage:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
        try:
            safetensors.numpy.save_file({"w": np.zeros(10_000)}, stage.bundle / "model.safetensors")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_reader_needs_no_right_to_write_unless_a_move_is_unfinished(bundles, old, monkeypatch):
    monkeypatch.setattr(publishing, "_PATIENCE_SECONDS", 0)
    with pytest.MonkeyPatch.context() as patch:
        refuse_writes(patch, errno.EROFS)
        assert onnxpress.verify(old).passed
    shutil.copytree(bundles[1], old / ".onnxpress-ready")
    refuse_writes(monkeypatch, errno.EROFS)
    with pytest.raises(OnnxpressError, match="the move cannot be finished"):
        onnxpress.load(old)
