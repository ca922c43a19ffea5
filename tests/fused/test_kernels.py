"""Each kernel against NumPy, at random shapes, with guard pages around all of its memory."""

from unittest import mock

import hypothesis
import numpy as np
import pytest
from fused_programs import FORMULAS, Sketch, guarded
from hypothesis import given
from hypothesis import strategies as st

from onnxpress.compression.fusing.tensors import inline
from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.kernels.formulas import BINARY, OPERATORS
from onnxpress.runtime.fused.sizes import MOST_REACH
from onnxpress.runtime.tensors import sqnr

QUICK = hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
LENGTHS = st.lists(st.integers(1, 40) | st.sampled_from([64, 97, 129, 300]), min_size=1, max_size=4)
WIDTHS = st.integers(1, 200)


def assert_close(sketch, instructions, db):
    """In each row, since one wrong row among many would hardly move a sum. Threads change no bit."""
    results = []
    for threads in (1, 3):
        with mock.patch.object(memory, "allocate", guarded(at_the_end=threads == 1)):
            results.append(sketch.run(instructions, threads))
    np.testing.assert_array_equal(*results)
    expected = sketch.expected()
    assert results[0].shape == expected.shape
    errors = np.square(results[0] - expected).mean(1)
    assert errors.max() <= max(np.square(expected).mean(), 0.3) * 10 ** (-db / 10)


@QUICK
@given(LENGTHS, WIDTHS, WIDTHS, st.booleans(), st.booleans())
def test_linear(instructions, lengths, depth, width, is_integer, is_transposed):
    sketch = Sketch(lengths)
    product = sketch.linear(sketch.input(depth), depth, width, is_integer, is_transposed)
    sketch.apply("Add", sketch.apply("Add", product, sketch.constant(width)), sketch.input(width))
    assert_close(sketch, instructions, 28 if is_integer else 110)


@QUICK
@given(LENGTHS, st.integers(256, 700), st.integers(256, 300), st.sampled_from(["usual", "outlier", "aligned"]))
def test_a_large_layer_in_float_is_close_and_cannot_overflow(instructions, lengths, depth, width, kind):
    sketch = Sketch(lengths)
    x, weights = sketch.input(depth), sketch.floats(depth, width)
    if kind == "outlier":
        sketch.values["x0"][:, 0] = 1000
    elif kind == "aligned":
        sketch.values["x0"][:] = weights[:, 0]
    sketch.add(p.Linear(x, inline(weights), None, False, False))
    assert_close(sketch, instructions, 65)


@QUICK
@given(LENGTHS, st.integers(2, 200), WIDTHS)
def test_integers_are_multiplied_exactly(instructions, lengths, depth, width):
    sketch = Sketch(lengths)
    sketch.linear(sketch.input(depth), depth, width)
    sketch.values["x0"] = sketch.random.integers(-100, 155, sketch.values["x0"].shape).astype(np.float32)
    sketch.values["x0"][:, :2] = -100, 154  # then a step is 1
    assert_close(sketch, instructions, 110)


@pytest.mark.parametrize("depth", [1020, 1024, 1028, 5000])
def test_long_sums_of_the_largest_products_do_not_overflow(instructions, depth):
    """Each column repeats one pair of weights. The largest add up to 128, which the int8 scheme still allows."""
    pairs = [(64, 64), (-64, -64), (127, 1), (-127, -1), (127, -127), (-1, 0), (1, 0), (0, 0)]
    weights, sketch = np.tile(np.array(pairs, np.int8).T, (depth // 2, 1)), Sketch([7])
    sketch.add(p.Linear(sketch.input(depth), inline(weights), inline(np.ones(len(pairs), np.float32)), False, True))
    sketch.values["x0"][:] = x = np.repeat([[254], [127], [1], [254], [-254], [254], [254]], depth, 1)
    np.testing.assert_allclose(sketch.run(instructions, 1), x @ weights.astype(int), rtol=1e-6, atol=40)


@QUICK
@given(LENGTHS, WIDTHS, WIDTHS)
def test_weights_in_blocks_and_a_rotation(instructions, lengths, depth, width):
    sketch, blocks = Sketch(lengths), -(-depth // 32)
    codes, scales = sketch.random.integers(0, 256, (width, blocks, 32), np.uint8), sketch.floats(width, blocks) / 99
    sketch.add(p.Linear(sketch.input(depth), inline(codes), inline(scales), False, False))
    assert_close(sketch, instructions, 110)
    sketch.add(p.Linear(sketch.input(64 * blocks), inline(sketch.floats(64, 64)), None, False, False))
    assert_close(sketch, instructions, 110)


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_is_right_over_its_whole_range(instructions, operator):
    sketch = Sketch([40])
    sketch.apply(operator, *(sketch.input(101) for _ in range(1 + (operator in BINARY))))
    sketch.values["x0"] = np.sinh(np.linspace(-6, 6, 4040, dtype=np.float32)).reshape(40, 101)
    assert OPERATORS.keys() == FORMULAS.keys()
    tolerance = 6e-4 if operator == "Gelu" else 5e-6
    np.testing.assert_allclose(sketch.run(instructions), sketch.expected(), rtol=1e-5, atol=tolerance)


@QUICK
@given(LENGTHS, st.integers(3, 200), st.integers(1, 3), st.booleans())
def test_norm(instructions, lengths, size, groups, is_centred):
    sketch = Sketch(lengths)
    x = sketch.add(p.Slice(sketch.input(size * groups + 5), 3, size * groups))
    sketch.apply("Mul", sketch.add(p.Norm(x, size, 1e-5, is_centred)), sketch.constant(size * groups))
    assert_close(sketch, instructions, 90)


@QUICK
@given(LENGTHS, st.integers(1, 40), st.integers(1, 3))
def test_rotary_and_pick(instructions, lengths, half, heads):
    sketch = Sketch(lengths)
    turned = sketch.add(p.Rotary(sketch.input(2 * half * heads), sketch.input(half), sketch.input(half)))
    assert_close(sketch, instructions, 120)
    sketch.values["rows"] = np.stack([np.cumsum(lengths) - 1, np.cumsum(lengths) - lengths], 1)
    sketch.add(p.Pick(turned, 2, (), "rows"))
    assert_close(sketch, instructions, 120)


@pytest.mark.parametrize(
    ("size", "value_size", "mask"),
    [(64, 64, ""), (32, 32, "bias"), (26, 7, ""), (72, 72, "window"), (8, 48, "causal"), (26, 7, "few")],
)
@QUICK
@given(lengths=LENGTHS, key_heads=st.integers(1, 3), group=st.integers(1, 2), spread=st.sampled_from([0.1, 1, 5]))
def test_attention(instructions, size, value_size, mask, lengths, key_heads, group, spread):
    sketch, heads, longest = Sketch(lengths), key_heads * group, max(lengths)
    query = sketch.input(heads * size, 3 * (mask == "few"), spread)
    sketch.values["bias"] = sketch.floats(len(lengths) ** (group - 1), heads ** (key_heads % 2), longest, longest)
    sketch.values["bias"][..., 1::3] = -np.inf
    reach = {"window": (9, 4), "causal": (MOST_REACH, 0)}.get(mask, ())
    key, value = sketch.input(key_heads * size), sketch.input(key_heads * value_size)
    sketch.add(p.Attention(query, key, value, heads, key_heads, size**-0.5, "bias" * (mask == "bias"), reach))
    assert_close(sketch, instructions, 45)


@QUICK
@given(LENGTHS, st.integers(10, 150))
def test_a_sequence_gets_the_same_bits_in_any_batch(instructions, lengths, inner):
    sketch = Sketch([*lengths, 270])
    sketch.layer(sketch.layer(sketch.input(64), 64, 2, inner), 64, 2, inner)
    together, rows = sketch.run(instructions, threads=2), sketch.values["x0"]
    assert sqnr([sketch.expected()], [together]) > 30
    for length, stop in zip(lengths, np.cumsum(lengths), strict=True):
        sketch.lengths, sketch.values = [length], {"kept": np.ones((1, length), bool), "x0": rows[stop - length : stop]}
        np.testing.assert_array_equal(sketch.run(instructions), together[stop - length : stop])


@QUICK
@given(st.integers(1, 200), st.integers(1, 150))
def test_a_causal_prefix_gets_the_same_bits_whatever_follows(instructions, prefix, rest):
    sketch = Sketch([prefix + rest])
    sketch.add(p.Attention(*(sketch.input(52) for _ in range(3)), 2, 2, 0.2, "", (MOST_REACH, 0)))
    for name in ("x0", "x1", "x2"):
        sketch.values[name][prefix:] *= 50
    whole = sketch.run(instructions)
    sketch.lengths = [prefix]
    sketch.values = {
        name: array[:, :prefix] if name == "kept" else array[:prefix] for name, array in sketch.values.items()
    }
    np.testing.assert_array_equal(sketch.run(instructions), whole[:prefix])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sequence_that_is_not_finite_gets_nan_and_spoils_no_other(instructions, bad):
    sketch = Sketch([5, 9, 200, 3])
    sketch.layer(sketch.input(64), 64, 2, 70)
    program, clean = sketch.program(), sketch.run(instructions)
    sketch.program, sketch.values["x0"][7, 3] = lambda: program, bad
    clean[5:14] = np.nan
    np.testing.assert_array_equal(sketch.run(instructions), clean)
