"""Refusals, sudden deaths and full disks. The input stays, and the output is wholly old or wholly new."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_files import PRECISIONS, initializers, noise, parse, product, save, snapshot

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.graph import layout, writing

W = noise(96, 64)


def refused(root, message, source="in/m.onnx", output="out.onnx", **options):
    before = snapshot(root)
    with pytest.raises(OnnxpressError, match=message):
        onnxpress.quantize(root / source, root / output, **options)
    return snapshot(root) == before


@pytest.fixture
def source(tmp_path):
    return save(product(W), tmp_path / "in" / "m.onnx", "data")


def point(source, **place):
    model = onnx.load(source, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(place.get(entry.key, entry.value))
    source.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("m.onnx", None, "does not exist"),
        ("m.onnx", b"", "not an ONNX model"),
        ("m.onnx", b"<html>Sign in</html>", "not an ONNX model"),
        ("m.onnx", b"PK\3\4" + bytes(99), "not an ONNX model"),
        ("m.onnx", product(W).SerializeToString()[:9000], "cut short"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("data", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("data", None, "data, which is missing"),
        ("data", W.tobytes()[:-1], "data is cut short"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused(tmp_path, source, file, content, message):
    (source.parent / file).unlink()
    if content is not None:
        (source.parent / file).write_bytes(content)
    assert refused(tmp_path, message)


@pytest.mark.parametrize(
    "place", [{"offset": -4}, {"offset": "far"}, {"length": 8}, {"location": ""}, {"location": "n" * 300}]
)
def test_a_bad_reference_is_refused(tmp_path, source, place):
    point(source, **place)
    assert refused(tmp_path, "damaged|names no file|Cannot read|missing")


@pytest.mark.parametrize("way", ["relative", "backslash", "absolute", "link", "linked folder"])
def test_data_outside_the_folder_is_refused(tmp_path, source, way):
    outside = (source.parent / "data").rename(tmp_path / "data")
    if way == "link":
        (source.parent / "data").symlink_to(outside)
    elif way == "linked folder":
        (source.parent / "up").symlink_to(tmp_path)
    locations = {"relative": "../data", "backslash": "..\\data", "absolute": outside, "linked folder": "up/data"}
    point(source, location=locations.get(way, "data"))
    assert refused(tmp_path, "outside its folder")


def test_a_loop_of_links_is_refused(tmp_path, source):
    (source.parent / "loop").symlink_to("loop")
    point(source, location="loop")
    assert refused(tmp_path, "missing")


def test_a_link_from_the_hub_cache_may_lead_only_to_its_blobs(tmp_path):
    source = save(product(W), tmp_path / "models--a--b" / "snapshots" / "0" / "m.onnx", "data")
    (source.parent / "data").symlink_to((source.parent / "data").rename(tmp_path / "private"))
    assert refused(tmp_path, "outside its folder", source)


@pytest.mark.parametrize("output", ["in/m.onnx", "in/data", "in/../in/m.onnx", "soft", "hard"])
def test_the_input_is_never_the_output(tmp_path, source, output):
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    assert refused(tmp_path, "same file", output=output)


@pytest.mark.parametrize(
    ("output", "message"), [("in", "is a folder"), ("in/data/o", "Cannot write"), ("n" * 300, "Cannot write")]
)
def test_an_impossible_output_is_refused(tmp_path, source, output, message):
    assert refused(tmp_path, message, output=output)


def test_a_data_file_that_is_not_ours_is_kept(tmp_path):
    save(product(W), tmp_path / "in" / "m.onnx", "out.onnx_data")
    assert refused(tmp_path, "holds something else", output="in/out.onnx", external_data=True)


def test_too_little_disk_is_refused_before_any_weight_is_read(tmp_path, source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    monkeypatch.delattr(writing, "write_tensors")
    assert refused(tmp_path, "Free some disk space")


def test_a_result_too_large_for_one_file_gets_a_data_file(tmp_path, source, monkeypatch):
    monkeypatch.setattr(layout, "PROTOBUF_LIMIT", 5000)
    assert refused(tmp_path, "--one-file", external_data=False)
    assert [file.name for file in onnxpress.quantize(source, tmp_path / "o.onnx").files] == ["o.onnx", "o.onnx_data"]


@pytest.mark.parametrize("use", ["MatMul(x, w)", "Gemm<transB=1>(x, w)", "MatMul(x, t)", "Gather(w, i)"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_weight_with_nan_is_refused(tmp_path, precision, use):
    weight = noise(64, 64)
    weight[63, 9] = np.nan
    text = f"g (float[N,64] x, int64[N] i) => (float[N,64] y) {{ t = Transpose(w) y = {use} }}"
    save(parse(text, w=weight), tmp_path / "in" / "m.onnx")
    assert refused(tmp_path, "'w' holds NaN", precision=precision)


class Death(BaseException):
    pass


def sabotage(patch, step, error):
    """Raise `error` in place of the change to the disk numbered `step`. After a Death, every later one fails too."""
    steps = itertools.count()

    def guard(owner, name):
        real = getattr(owner, name)

        def guarded(*arguments, **options):
            now = next(steps)
            if now == step or (now > step and isinstance(error, Death)):
                raise error
            return real(*arguments, **options)

        patch.setattr(owner, name, guarded)

    for owner, name in (
        (Path, "replace"),
        (Path, "unlink"),
        (os, "link"),
        (shutil, "copyfile"),
        (writing, "write_tensors"),
    ):
        guard(owner, name)
    return steps


def contents(path):
    return {name: array.tobytes() for name, array in initializers(path).items()} if path.exists() else None


@pytest.mark.parametrize("error", [Death(), OSError(errno.ENOSPC, "No space left")], ids=["death", "full disk"])
@pytest.mark.parametrize("next_external", [False, True])
@pytest.mark.parametrize("new_external", [False, True])
@pytest.mark.parametrize("old_external", [None, False, True])
def test_a_failure_at_any_step_leaves_one_whole_model(
    tmp_path, source, monkeypatch, old_external, new_external, next_external, error
):
    older, inputs = save(product(-W), tmp_path / "older.onnx"), snapshot(source.parent)
    new = contents(onnxpress.quantize(source, tmp_path / "new.onnx").files[0])
    for step in itertools.count():
        output = tmp_path / str(step) / "o.onnx"
        if old_external is not None:
            onnxpress.quantize(older, output, external_data=old_external)
        old = contents(output)
        with monkeypatch.context() as patch:
            steps = sabotage(patch, step, error)
            with contextlib.suppress(Death, OnnxpressError):
                onnxpress.quantize(source, output, external_data=new_external)
        # `onnx` refuses data with a second hard link, which a copy of the folder does not have.
        assert contents(shutil.copytree(output.parent, tmp_path / f"copy{step}") / output.name) in (old, new)
        result = onnxpress.quantize(source, output, external_data=next_external)
        assert set(output.parent.iterdir()) == set(result.files)
        assert contents(output) == new
        if next(steps) <= step:
            break
    assert step >= 2
    assert snapshot(source.parent) == inputs
