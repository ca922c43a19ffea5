"""Each file of a bundle cut short, emptied, deleted or changed by a bit: no command answers wrongly, or crashes."""

import shutil

import numpy as np
import own_process
import pytest
from made_up_bundles import KINDS, call
from tiny_models import feeds, snapshot

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.graph import layout

WAY_OUT = r"Copy or build the bundle again|Build it again|Give a folder that"


def damaged(folder, names):
    """Yields each name while that file is damaged, once for each way."""
    for name in names:
        path = folder / name
        whole = path.read_bytes()
        middle = len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
        # The manifest has no hash of its own.
        for content in (whole[:middle], b"", None, *([] if name == "onnxpress.json" else [flipped])):
            path.unlink() if content is None else path.write_bytes(content)
            yield name
        path.write_bytes(whole)


def names_in(folder):
    return [name.as_posix() for name in snapshot(folder)]


@pytest.mark.parametrize("kind", KINDS)
def test_load_names_the_damaged_file(made_up, tmp_path, kind):
    bundle = shutil.copytree(made_up[kind], tmp_path / "out")
    for name in damaged(bundle, names_in(bundle)):
        with pytest.raises(OnnxpressError, match=WAY_OUT) as refusal:
            onnxpress.load(bundle)
        assert name.rpartition("/")[2] in str(refusal.value)


@pytest.fixture(scope="module")
def for_web(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "PROTOBUF_LIMIT", 20_000)
        return onnxpress.build(model, tmp_path_factory.mktemp("web"), target="web", precision="fp32", samples=8).bundle


def test_every_command_refuses_what_it_depends_on(for_web, model, tmp_path):
    bundle, sample = shutil.copytree(for_web, tmp_path / "out"), feeds(np.ones((1, 64)))
    run_reads = ["onnxpress.json", "config.json", "onnx/model.onnx", "onnx/model.onnx_data"]
    answer = onnxpress.run(bundle, sample)
    for name in damaged(bundle, [*run_reads, "reference/inputs.json", "reference/arrays.npz"]):
        refusing = [lambda: onnxpress.serve(bundle, port=0), lambda: onnxpress.push(bundle, "me/m", dry_run=True)]
        if name in run_reads:
            refusing.append(lambda: onnxpress.run(bundle, sample))
        else:
            assert onnxpress.run(bundle, sample) == answer
        if name.startswith("onnx/"):
            refusing.append(lambda: onnxpress.bench(bundle))
        if name == "onnxpress.json":
            refusing += [lambda: onnxpress.verify(bundle), lambda: onnxpress.inspect(bundle)]
            refusing.append(lambda: onnxpress.build(model, tmp_path / "again", plan=bundle))
        else:
            assert [check.name for check in onnxpress.verify(bundle).checks if not check.passed] == [name]
        for attempt in refusing:
            with pytest.raises(OnnxpressError, match=WAY_OUT):
                attempt()


def test_the_line_ends_that_git_gives_a_checkout_are_no_damage(made_up, bundles, old, tmp_path):
    text = shutil.copytree(made_up["text"], tmp_path / "text")
    for path in (path for folder in (text, old) for path in folder.rglob("*") if path.suffix in (".json", ".md")):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert call(onnxpress.load(text), "text", 0) == call(onnxpress.load(made_up["text"]), "text", 0)
    assert onnxpress.verify(old).passed
    own_process.publish(bundles[1], old)
    assert snapshot(old) == snapshot(bundles[1])
