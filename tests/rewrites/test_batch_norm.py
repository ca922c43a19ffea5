"""What is folded into a convolution, and what must not be."""

import pytest
from rewrite_kit import floats, graph, rewritten

from onnxpress.rewrites import batch_norm

FEED = {"x": floats(2, 4, 4, 4)}
CONV = "c = Conv(x, @w(4,4,1,1))"
NORM = "@gain(4), @shift(4), @mean(4), $[0.5,1.0,2.0,0.0]"


def applied(body, outputs=""):
    return rewritten(graph("float[B,4,4,4] x", "float[?,?,?,?] y" + outputs, body), batch_norm)


@pytest.mark.parametrize(
    "body",
    [
        f"{CONV}  y = BatchNormalization(c, {NORM})",
        f"c = Conv<group=4>(x, @w(4,1,3,3), @b(4))  y = BatchNormalization<epsilon=0.1>(c, {NORM})",
        f"{CONV}  m = Mul(@s(4,1,1), c)  a = Add(m, @t(1,4,1,1))  s2 = Sub(a, $0.5)  y = Div(s2, @d(4,1,1))",
        "p = Pad(x, $[0,0,0,1,0,0,2,3])  y = Conv<pads=[1,0,0,1], strides=[2,2]>(p, @w(4,4,3,3))",
        'p = Pad(x, $[0,0,1,1,0,0,1,1], $0.0)  y = Conv<auto_pad="VALID">(p, @w(4,4,3,3))',
    ],
)
def test_only_the_convolution_is_left(body):
    result = applied(body)
    assert result.operators == ["Conv"]
    assert result.agrees(FEED)


def test_a_bias_that_two_convolutions_share_changes_for_one():
    result = applied("c = Conv(x, @w(4,4,1,1), @b(4))  m = Mul(c, @s(4,1,1))  y = Conv(m, @v(4,4,1,1), b)")
    assert result.operators == ["Conv", "Conv"]
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        pytest.param(f"{CONV}  y = BatchNormalization(c, {NORM})", ", float[B,4,4,4] c", id="also an output"),
        pytest.param(f"{CONV}  n = BatchNormalization(c, {NORM})  y = Add(n, c)", "", id="two readers"),
        pytest.param(f"{CONV}  n = BatchNormalization(c, {NORM})  y = Conv(n, w)", "", id="a shared kernel"),
        pytest.param(f"{CONV}  y, m, v = BatchNormalization<training_mode=1>(c, {NORM})", "", id="training"),
        pytest.param(f"{CONV}  y = Mul(c, @s(4))", "", id="along the width"),
        pytest.param(f"{CONV}  y = Add(c, @s(4,4,4))", "", id="for each position"),
        pytest.param("c = Conv(x, @w(1,4,1,1))  y = Mul(c, @s(4,1,1))", "", id="more channels than before"),
        pytest.param(f"{CONV}  y = Div(@s(4,1,1), c)", "", id="a reciprocal"),
        pytest.param(f"{CONV}  y = Div(c, $0.0)", "", id="by zero"),
        pytest.param(f"{CONV}  y = Mul(c, c)", "", id="a square"),
        pytest.param("p = Pad(x, $[0,0,1,1,0,0,1,1], $1.0)  y = Conv(p, @w(4,4,3,3))", "", id="padded with ones"),
        pytest.param('p = Pad<mode="edge">(x, $[0,0,1,1,0,0,1,1])  y = Conv(p, @w(4,4,3,3))', "", id="edges"),
        pytest.param("p = Pad(x, $[0,1,0,0,0,0,0,0])  y = Conv(p, @w(4,5,3,3))", "", id="padded channels"),
        pytest.param("p = Pad(x, $[0,0,-1,0,0,0,0,0])  y = Conv(p, @w(4,4,3,3))", "", id="cropped"),
        pytest.param('p = Pad(x, $[0,0,1,1,0,0,1,1])  y = Conv<auto_pad="SAME_UPPER">(p, @w(4,4,3,3))', "", id="same"),
    ],
)
def test_it_stays(body, outputs):
    result = applied(body, outputs)
    assert not result.count(batch_norm)
    assert result.agrees(FEED)
