"""The rewrites that change weights: folded scales and merged products."""

import pytest
from rewrite_kit import attend, floats, graph, rewritten

from onnxpress.rewrites import merged_linears, scales

FEED = {"x": floats(2, 8, 8)}
UNMASKED = "#biased = Identity(#scaled)"


def applied(body, outputs=""):
    return rewritten(graph("float[B,8,8] x", "float[B,8,8] y" + outputs, body))


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, @w(8,8))  y = Mul(p, @s(8))",
        "p = MatMul(x, @w(8,8))  b = Add(p, @bias(8))  y = Mul($0.5, b)",
        "p = MatMul(x, @w(8,8))  b = Add(p, @bias(8))  y = Mul(b, bias)",
        "p = MatMul(x, @w(8,8))  r = Relu(p)  y = Mul(r, $2.0)",
        "n = LayerNormalization(x, @g(8), @b(8))  y = Mul(n, @s(1,1,8))",
        "n = LayerNormalization(x, @g(8), g)  y = Mul(n, @s(8))",
    ],
)
def test_a_scale_is_folded(body):
    result = applied(body)
    assert result.count(scales) == 1
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("p = MatMul(x, @w(8,8))  y = Mul(p, @s(8,1))", ""),
        ("p = MatMul(x, @w(8,8))  y = Mul(p, @s(8))", ", float[B,8,8] p"),
        ("p = MatMul(x, @w(8,8))  q = MatMul(p, w)  y = Mul(q, @s(8))", ""),
        ("p = MatMul(x, @w(8,8))  r = Relu(p)  y = Mul(r, $-2.0)", ""),
        (
            "p = MatMul(x, @w(8,8))  t = Transpose<perm=[0,2,1]>(p)  s = MatMul(p, t)  soft = Softmax(s)"
            "  m = MatMul(soft, p)  y = Mul(m, @scale(8))",
            "",
        ),
    ],
    ids=["along positions", "also an output", "a shared weight", "negative after ReLU", "values that are keys too"],
)
def test_a_scale_stays(body, outputs):
    result = applied(body, outputs)
    assert not result.count(scales)
    assert result.agrees(FEED)


@pytest.mark.parametrize("unbiased", ["", "k"])
def test_queries_keys_and_values_become_one_product(unbiased):
    body = attend("x", "y", UNMASKED).replace(f"Add(y_{unbiased}0, @y_b{unbiased}(8))", f"Identity(y_{unbiased}0)")
    result = applied(body)
    assert [node.inputs[1].shape.numpy() for node in result.nodes("MatMul")] == [(8, 24), (8, 8)]
    assert result.agrees(FEED)


def test_only_products_of_one_input_merge():
    result = applied("other = Tanh(x)" + attend("x", "y", UNMASKED, source="other"))
    assert sorted(node.inputs[1].shape.numpy() for node in result.nodes("MatMul")) == [(8, 8), (8, 8), (8, 16)]
    assert result.agrees(FEED)


def test_weights_that_layers_share_stay_apart():
    result = applied(attend("x", "h", UNMASKED) + attend("h", "y", UNMASKED).replace("@y_", "@h_"))
    assert not result.count(merged_linears)
    assert result.agrees(FEED)
