"""An output that exists already: its permissions, its links, and whether it may be replaced at all."""

import os
import stat
import sys
from pathlib import Path

import pytest
from onnx_files import db, noise, product, run, save, snapshot

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.graph import writing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes, and links need a privilege")
either_command = pytest.mark.parametrize("command", [onnxpress.quantize, onnxpress.optimize])
W, X = noise(96, 64), noise(2, 96)


@pytest.fixture
def source(tmp_path):
    return save(product(W), tmp_path / "in" / "m.onnx")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def is_new(path):
    return db(X @ W, run(path, x=X)[0]) > 30


@either_command
@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o440])
def test_permissions_stay_and_a_new_data_file_follows_them(tmp_path, source, command, wanted):
    output = save(product(-W), tmp_path / "out.onnx")
    output.chmod(wanted)
    assert [mode(file) for file in command(source, output, external_data=True).files] == [wanted, wanted]
    assert is_new(output)


def test_a_data_file_keeps_its_own_permissions_and_is_never_more_open_on_the_way(tmp_path, source, monkeypatch):
    graph, data = onnxpress.quantize(source, tmp_path / "out.onnx", external_data=True).files
    graph.chmod(0o644)
    data.chmod(0o600)
    modes, write_tensors = [], writing.write_tensors
    monkeypatch.setattr(
        writing, "write_tensors", lambda path, *rest: (modes.append(mode(path)), write_tensors(path, *rest))
    )
    onnxpress.quantize(source, graph, external_data=True)
    assert (mode(graph), mode(data), set(modes)) == (0o644, 0o600, {0o600})


@either_command
@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_is_written_through(tmp_path, source, command, dangling):
    real, link = save(product(-W), tmp_path / "store" / "v1.onnx"), tmp_path / "latest.onnx"
    link.symlink_to("store/v1.onnx")
    if dangling:
        real.unlink()
    command(source, link)
    assert link.is_symlink() and is_new(real)


def test_links_to_a_model_with_a_data_file(tmp_path, source):
    older = save(product(-W), tmp_path / "in" / "older.onnx")
    real, data = onnxpress.quantize(older, tmp_path / "store" / "m.onnx", external_data=True).files
    (tmp_path / "m.onnx").symlink_to(real)
    before = snapshot(tmp_path)
    with pytest.raises(OnnxpressError, match="link into another folder"):
        onnxpress.quantize(source, tmp_path / "m.onnx", external_data=True)
    assert snapshot(tmp_path) == before
    (tmp_path / data.name).symlink_to(data)
    data.symlink_to(data.rename(data.with_name("weights.bin")))
    onnxpress.quantize(source, tmp_path / "m.onnx", external_data=True)
    assert data.is_symlink() and (tmp_path / "m.onnx").is_symlink() and is_new(tmp_path / "m.onnx")


def test_a_link_to_itself_is_refused(tmp_path, source):
    (tmp_path / "out.onnx").symlink_to("out.onnx")
    with pytest.raises(OnnxpressError, match="leads back to itself"):
        onnxpress.quantize(source, tmp_path / "out.onnx")


@either_command
@pytest.mark.parametrize("content", [b"text,label\n", b"PK\3\4" + bytes(99), W.tobytes(), b"\x08\x08"], ids=range(4))
def test_a_file_that_is_not_onnx_is_kept(tmp_path, source, command, content):
    (tmp_path / "out.onnx").write_bytes(content)
    before = snapshot(tmp_path)
    with pytest.raises(OnnxpressError, match="not an ONNX model, so it was not overwritten"):
        command(source, tmp_path / "out.onnx")
    assert snapshot(tmp_path) == before


def test_an_empty_file_and_a_model_without_its_data_are_replaced(tmp_path, source):
    (tmp_path / "empty.onnx").touch()
    save(product(-W), tmp_path / "orphan.onnx", "gone")
    (tmp_path / "gone").unlink()
    for name in ("empty.onnx", "orphan.onnx"):
        assert is_new(onnxpress.quantize(source, tmp_path / name).files[0])


@either_command
@pytest.mark.parametrize("external", [False, True])
def test_what_replaces_a_file_is_on_the_disk_first(tmp_path, source, monkeypatch, command, external):
    output = save(product(-W), tmp_path / "out.onnx")
    synced, moved, replace = set(), [], Path.replace

    def move(new, old):
        if old.parent == tmp_path:
            moved.append(new.stat().st_ino in synced)
        return replace(new, old)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", move)
    command(source, output, external_data=external)
    assert moved and all(moved) and tmp_path.stat().st_ino in synced
