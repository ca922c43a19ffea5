"""Symbolic lengths through convolutions, against the lengths that ONNX Runtime gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rewrite_kit import graph, loaded, run

from onnxpress.graph import dims
from onnxpress.graph.shapes import Shapes

LAYER = st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3), st.integers(1, 2))


def value_at(dim, length):
    base, offset, stride = dims.strided(dim)
    assert base == dims.named("S")
    return (length + offset) // stride


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(LAYER, min_size=1, max_size=3), st.integers(400, 440), st.booleans())
def test_a_chain_of_convolutions_has_the_inferred_length(layers, length, cuts_last):
    body = [
        f"x{at + 1} = Conv<strides=[{stride}], pads=[{pad},{pad // 2}], dilations=[{gap}]>(x{at}, @w{at}(1,1,{size}))"
        for at, (size, stride, pad, gap) in enumerate(layers)
    ]
    last = f"Slice(x{len(layers)}, $[0], $[-1], $[2])" if cuts_last else f"Relu(x{len(layers)})"
    proto = graph("float[B,1,S] x0", "float[B,1,T] y", f"{' '.join(body)} y = {last}")
    model = loaded(proto)
    actual = run(proto, {"x0": np.zeros((1, 1, length), np.float32)})["y"].shape[2]
    assert value_at(Shapes(model).of(model.graph.outputs[0])[2], length) == actual


@pytest.mark.parametrize(("kernel", "is_known"), [(5, True), (3, False)])
def test_a_division_is_a_floor_only_where_no_input_makes_it_negative(kernel, is_known):
    """At a length of 3, Div gives (3 - 5) / 4 = 0 and the floor is -1. Only the wider kernel rules that length out."""
    body = f"""c = Conv<strides=[4]>(x, @w(1,1,{kernel}))  s = Shape<start=2>(x)
        room = Sub(s, $[5])  steps = Div(room, $[4])  y = Add(steps, $[1])"""
    model = loaded(graph("float[B,1,S] x", "float[B,1,T] c, int64[1] y", body))
    shapes, (convolved, counted) = Shapes(model), model.graph.outputs
    assert (shapes.content(counted)[0] == shapes.of(convolved)[2]) == is_known
    assert (dims.strided(shapes.content(counted)[0])[2] > 1) == is_known
