import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxpress.compression.gptq import round_weights
from onnxpress.compression.rewriting import evaluate
from onnxpress.compression.smoothing import Smoothing, find_smoothing, rebalance
from onnxpress.compression.statistics import Accumulator
from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.edit import Builder, kind, sort_and_prune
from onnxpress.graph.layers import linear_at
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import ChannelFormat

seeded = settings(derandomize=True, deadline=None, max_examples=20)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def statistics(rows, step=97):
    accumulator = Accumulator(rows.shape[1], with_covariance=True)
    for start in range(0, len(rows), step):
        accumulator.add(rows[start : start + step])
    return accumulator.result()


@seeded
@given(st.integers(2, 1500), st.integers(1, 700))
def test_statistics_equal_those_of_all_rows_at_once(count, step):
    rows = normal(count, 6, seed=count) + 1000
    seen = statistics(rows, step)
    assert seen.count == count
    np.testing.assert_allclose(seen.mean, rows.mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(seen.covariance, np.cov(rows.T, bias=True), atol=2e-3)
    np.testing.assert_array_equal([seen.low, seen.high], [rows.min(0), rows.max(0)])
    assert {row.tobytes() for row in seen.rows} <= {row.tobytes() for row in rows}


def test_statistics_hold_no_more_after_more_rows():
    accumulator, held = Accumulator(64, with_covariance=True), []
    tracemalloc.start()
    for count in (10, 100):
        for _ in range(count):
            accumulator.add(normal(300, 64))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] < held[0] + 10_000


def test_activations_that_are_not_finite_give_no_statistics():
    assert statistics(np.full((4, 4), np.nan, np.float32)) is None


@seeded
@given(st.integers(1, 90), st.floats(0, 2), st.booleans())
def test_compensated_int8_codes_cannot_saturate(depth, offset, per_tensor):
    weights, seen = (
        normal(depth, 5, seed=depth) * 0.1 + offset,
        statistics(normal(300, 3) @ normal(3, depth) + 0.1 * normal(300, depth)),
    )
    rounded, restored = round_weights(weights, ChannelFormat(per_tensor=per_tensor, bounded_pairs=True), seen, "w")
    assert np.abs(rounded.steps).max() <= 127
    assert np.abs(rounded.steps[:, :-1:2] + rounded.steps[:, 1::2]).max(initial=0) <= 128
    np.testing.assert_allclose(restored, rounded.steps.T * rounded.grid.scale)


@pytest.mark.parametrize("symmetric", [True, False])
def test_compensation_beats_nearest_rounding_on_correlated_inputs(symmetric):
    rows, weights, format = (
        normal(900, 8) @ normal(8, 70) + 0.2 * normal(900, 70, seed=1),
        normal(70, 9, seed=2),
        BlockFormat(4, 32, symmetric),
    )
    nearest = format.round(weights.T, "w")
    plain = (nearest.steps * np.repeat(nearest.grid.scale, 32, axis=1))[:, :70].T
    compensated = round_weights(weights, format, statistics(rows[:600]), "w")[1]
    assert np.linalg.norm(rows[600:] @ (weights - compensated)) < 0.6 * np.linalg.norm(rows[600:] @ (weights - plain))


def test_only_uneven_channels_are_equalised():
    rows, weights = normal(600, 64), normal(64, 64, seed=1)
    assert find_smoothing(statistics(rows), weights, True, 100).factors is None
    rows[:, 7] *= 50
    factors = find_smoothing(statistics(rows), weights, True, 100).factors
    assert factors[7] > 4 * np.delete(factors, 7).max()


def test_few_samples_never_make_a_quiet_channel_louder():
    rows, weights = normal(640, 64), normal(64, 64, seed=1)
    rows[:, 7] *= 50
    rows[:, 9] /= 50
    few, many = (find_smoothing(statistics(rows, step), weights, True, 100).factors for step in (64, 16))
    assert many[9] < 0.5
    assert few.min() == 1


NEIGHBOURS = {  # the graph before the product, and how many nodes equalising may add
    "a norm": ("h = LayerNormalization(x, g, b) m = MatMul(h, w) y = Add(m, b)", 0),
    "a product": ("p = MatMul(x, v) h = Add(p, g) m = MatMul(h, w) y = Add(m, b)", 0),
    "a norm with a skip": (
        "h = LayerNormalization(x, g, b) m = MatMul(h, w) a = Add(m, b) r = Relu(a) "
        "p = MatMul(r, v) q = Add(p, b) y = Add(q, h)",
        1,
    ),
    "a norm that others read": ("h = LayerNormalization(x, g, b) m = MatMul(h, w) a = Add(m, b) y = Mul(a, h)", 2),
    "nothing to fold into, and no bias": ("h = Tanh(x) y = MatMul(h, w)", 3),
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_equalising_changes_no_answer_and_folds_where_it_can(neighbour):
    text, added = NEIGHBOURS[neighbour]
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[3,8] x) => (float[3,8] y) {{ {text} }}'
    )
    weights = {"w": normal(8, 8), "v": normal(8, 8, seed=1), "g": normal(8, seed=2), "b": normal(8, seed=3)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    model, feed = ir.from_proto(proto), {"x": normal(3, 8, seed=4)}
    fill_dtypes(model)
    expected, nodes = evaluate(model, feed)[0], len(model.graph)
    (product,) = (linear_at(node) for node in model.graph if kind(node) == "MatMul" and node.inputs[1].name == "w")
    rebalance(Builder(model), [product], Smoothing(normal(8, seed=5), np.exp(normal(8, seed=6))))
    sort_and_prune(model)
    np.testing.assert_allclose(evaluate(model, feed)[0], expected, atol=1e-4)
    assert len(model.graph) == nodes + added
