"""Lazy views against NumPy."""

import numpy as np
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_files import noise, quick

from onnxpress.graph.stored import FileTensor
from onnxpress.graph.tensors import Converted, InMemory, Joined, Reshaped, Scaled, transposed


def viewed(step, tensor, array):
    height, width = array.shape
    if step == "transpose":
        return transposed(tensor), array.T
    if step == "convert":
        return Converted(Converted(tensor, ir.DataType.FLOAT16), ir.DataType.FLOAT), array.astype("f2").astype("f4")
    if step == "scale rows":
        return Scaled(tensor, noise(height), 0), array * noise(height)[:, None]
    if step == "scale columns":
        return Scaled(tensor, noise(width), 1), array * noise(width)
    if step == "join":
        return Joined([tensor, InMemory(noise(height, 2)), tensor]), np.hstack([array, noise(height, 2), array])
    shape = {"swap sizes": (width, height), "one row": (1, array.size), "one column": (array.size, 1)}[step]
    return Reshaped(tensor, shape), array.reshape(shape)


STEPS = ("transpose", "convert", "scale rows", "scale columns", "join", "swap sizes", "one row", "one column")


@settings(quick, max_examples=200)
@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.sampled_from(STEPS), max_size=4), st.data())
def test_any_tile_of_any_view_is_what_numpy_gives(tmp_path_factory, height, width, steps, data):
    array, path = noise(height, width), tmp_path_factory.getbasetemp() / "values"
    path.write_bytes(b"x" + array.tobytes())
    tensor = FileTensor(path, 1, ir.DataType.FLOAT, array.shape)
    for step in steps:
        tensor, array = viewed(step, tensor, array)
    tile = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in array.shape)
    np.testing.assert_array_equal(tensor.read(*tile), array[tile], strict=True)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
