import numpy as np
import pytest
from rewrite_kit import RAGGED, TEXT, encoder, floats, graph, rewritten

from onnxpress.rewrites import cleanup, row_pruning

FEED = {"x": floats(2, 6, 8), "at": np.array([[5, 0], [2, -1]]), "which": np.array([3, -1, 3])}
INPUTS = "float[B,S,8] x, int64[B,2] at, int64[K] which"
PRODUCT = "p = MatMul(x, @w(8,8))  b = Add(p, @bias(8))  h = Relu(b)  "


def pruned(outputs, body):
    return rewritten(graph(INPUTS, outputs, body), cleanup, row_pruning)


@pytest.mark.parametrize(
    ("shape", "selection"),
    [
        ("B,8", "y = Gather<axis=1>(h, $0)"),
        ("B,8", "y = Gather<axis=-2>(h, $-1)"),
        ("B,K,8", "y = Gather<axis=1>(h, which)"),
        ("S,8", "y = Gather(h, $1)"),
        ("B,1,8", "y = Slice(h, $[0], $[1], $[1])"),
        ("B,1,8", "y = Slice(h, $[-1], $[9223372036854775807], $[-2])"),
        ("B,S,2", "y = Gather<axis=2>(h, $[7,1])"),
        ("B,S,3", "y = Slice(h, $[-4], $[-1], $[2])"),
        ("B,2,8", "n = Unsqueeze(at, $[2])  e = Expand(n, $[1,1,8])  y = GatherElements<axis=1>(h, e)"),
        ("B,2,8", "n = Unsqueeze(at, $[2])  y = GatherND<batch_dims=1>(h, n)"),
        ("B,8", "a = Gather<axis=1>(h, $0)  c = Gather<axis=1>(h, $-1)  y = Sub(a, c)"),
        ("B,2", "a = Gather<axis=1>(h, $0)  y = Gather<axis=1>(a, $[1,2])"),
        (
            "B,2,8",
            "n = Unsqueeze(at, $[2])  e = Tile(n, $[1,1,8])  a = GatherElements<axis=1>(h, e)"
            "  c = Slice(h, $[0], $[1], $[1])  y = Mul(a, c)",
        ),
    ],
)
def test_a_selection_moves_before_the_product(shape, selection):
    result = pruned(f"float[{shape}] y", PRODUCT + selection)
    assert result.count(row_pruning) == 1
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    ("outputs", "rest"),
    [
        pytest.param("float[B,8] y, float[B,S,8] h", "y = Gather<axis=1>(h, $0)", id="also an output"),
        pytest.param("float[B,S,8] y", "a = Slice(h, $[0], $[1], $[1])  y = Add(a, h)", id="also read whole"),
        pytest.param("float[B,8] y", "s = Softmax<axis=1>(h)  y = Gather<axis=1>(s, $0)", id="softmax along it"),
        pytest.param("float[B,8] y", "s = CumSum(h, $1)  y = Gather<axis=1>(s, $-1)", id="running sum"),
        pytest.param("float[B,S] y", "s = LayerNormalization(h, @g(8))  y = Gather<axis=2>(s, $0)", id="norm along it"),
        pytest.param("float[B,S,K] y", "y = Gather<axis=2>(h, which)", id="columns from an input"),
        pytest.param("float[B,8] y", "s = Concat<axis=1>(x, h)  y = Gather<axis=1>(s, $-1)", id="joined along it"),
        pytest.param("float[B,4] y", "s = Reshape(h, $[0,-1,4])  y = Gather<axis=1>(s, $1)", id="regrouped"),
        pytest.param(
            "float[B,1,8] y", "n = ArgMax<axis=1>(h)  y = GatherElements<axis=1>(h, n)", id="an index for each channel"
        ),
        pytest.param(
            "float[B,8] y",
            "m = ReduceMax<keepdims=0>(h, $[0,2])  n = ArgMax<keepdims=0>(m)  y = Gather<axis=1>(h, n)",
            id="indices made from it",
        ),
    ],
)
def test_a_selection_stays_where_more_is_needed(outputs, rest):
    result = pruned(outputs, PRODUCT + rest)
    assert not result.count(row_pruning)
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    ("positions", "step", "count"),
    [("Identity(top)", "n", 1), ("Sub(top, $4)", "n", 0), ("Identity(top)", "$2", 0)],
    ids=["within the row", "may leave the row", "another stride"],
)
def test_indexing_by_row_as_the_legacy_exporter_spells_it(positions, step, count):
    body = f"""
        s = Shape(x)  batch = Gather(s, $0)  n = Gather(s, $1)  rows = Range($0, batch, $1)  offsets = Mul(rows, {step})
        m = ReduceMax<keepdims=0>(x, $[2])  top = ArgMax<axis=-1, keepdims=0>(m)  positions = {positions}
        places = Add(positions, offsets)  flat = Flatten<axis=2>(h)  y = Gather(flat, places)
    """
    result = pruned("float[B,8] y", PRODUCT + body)
    assert result.count(row_pruning) == count
    assert result.agrees(FEED)


def test_a_classifier_computes_one_query_in_its_last_layer():
    result = rewritten(encoder("float[B,8] y", "y = Gather<axis=1>(h, $0)"))
    assert result.count(row_pruning) == 2
    assert result.agrees(RAGGED)


@pytest.mark.parametrize("batch", ["B", "rows"])
def test_positions_from_an_input_are_pruned_whatever_the_batch_is_called(batch):
    head = "n = Unsqueeze(at, $[2])  e = Expand(n, $[1,1,8])  y = GatherElements<axis=1>(h, e)"
    result = rewritten(encoder("float[B,2,8] y", head, (TEXT + ", int64[B,2] at").replace("B", batch)))
    assert result.count(row_pruning) == 2
    assert result.agrees(RAGGED | {"at": np.array([[0, 5], [4, 1], [2, 2], [-1, 1]])})


def test_no_positions_at_all_may_be_asked_for():
    result = rewritten(encoder("float[B,K,8] y", "y = Gather<axis=1>(h, which)", TEXT + ", int64[K] which"))
    assert result.agrees(RAGGED | {"which": np.array([1, 4])}, RAGGED | {"which": np.zeros(0, np.int64)})
