"""Weights split over several data files."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from tiny_models import save_chain

from onnxpress import OnnxpressError
from onnxpress.graph import writing
from onnxpress.graph.reading import read_model

WEIGHT = 64 * 64 * 4
LIMITS = {0: None, 2: 2 * WEIGHT, 3: WEIGHT}  # by the number of data files that three weights then take


def drafted(folder, output, limit, first=1):
    weights = np.arange(first, first + 3)[:, None, None] * np.ones((3, 64, 64))
    model = read_model(save_chain(folder / f"in{first}.onnx", weights)).model
    model.metadata_props[writing.WRITER_KEY] = "fp32"
    return writing.draft(model, output, max_file_bytes=limit)


def values(path):
    return [float(onnx.numpy_helper.to_array(tensor).mean()) for tensor in onnx.load(path).graph.initializer]


@pytest.mark.parametrize(("limit", "count"), [(4 * WEIGHT, 0), (3 * WEIGHT, 1), (2 * WEIGHT, 2), (100, 3)])
def test_files_are_named_as_transformers_js_expects(tmp_path, limit, count):
    file, shares = drafted(tmp_path, tmp_path / "out/m.onnx", limit), []
    writing.write(file, on_share=shares.append)
    names = ["m.onnx", "m.onnx_data", "m.onnx_data_1", "m.onnx_data_2"][: count + 1]
    assert [path.name for path in file.files] == names == sorted(path.name for path in file.path.parent.iterdir())
    sizes = [path.stat().st_size for path in file.files]
    assert sum(sizes) == file.size
    assert max(sizes) <= max(limit, WEIGHT)
    assert values(file.path) == [1, 2, 3]
    assert shares == sorted(shares) and shares[-1] == 1


def test_a_later_chunk_that_is_not_ours_is_kept(tmp_path):
    writing.write(drafted(tmp_path, tmp_path / "m.onnx", LIMITS[2]))
    (tmp_path / "m.onnx_data_2").write_text("mine")
    with pytest.raises(OnnxpressError, match="onnx_data_2, which holds something else"):
        writing.write(drafted(tmp_path, tmp_path / "m.onnx", LIMITS[3]))
    writing.write(drafted(tmp_path, tmp_path / "m.onnx", None))
    assert [path.read_text() for path in tmp_path.glob("m.onnx_*")] == ["mine"]


class Death(BaseException):
    pass


@pytest.mark.parametrize(("old", "new", "after"), [(3, 2, 0), (2, 3, 2), (3, 0, 2), (0, 3, 3), (3, 2, 3)])
def test_a_death_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, old, new, after):
    def dying(real):
        def guarded(*arguments, **options):
            if next(steps) >= step:
                raise Death
            return real(*arguments, **options)

        return guarded

    for step in itertools.count():
        output, steps = tmp_path / str(step) / "m.onnx", itertools.count()
        writing.write(drafted(tmp_path, output, LIMITS[old]))
        file = drafted(tmp_path, output, LIMITS[new], first=4)
        with monkeypatch.context() as patch, contextlib.suppress(Death):
            patch.setattr(os, "getpid", lambda: 999_999_999)  # no live process has this number
            for owner, name in ((Path, "replace"), (Path, "unlink"), (os, "link"), (writing, "write_tensors")):
                patch.setattr(owner, name, dying(getattr(owner, name)))
            writing.write(file)
        # `onnx` refuses data with a second hard link, which a copy of the folder does not have.
        assert values(shutil.copytree(output.parent, tmp_path / f"copy{step}") / "m.onnx") in ([1, 2, 3], [4, 5, 6])
        file = drafted(tmp_path, output, LIMITS[after], first=7)
        writing.write(file)
        assert (set(output.parent.iterdir()), values(output)) == (set(file.files), [7, 8, 9])
        if next(steps) <= step:
            break
    assert step >= 4
