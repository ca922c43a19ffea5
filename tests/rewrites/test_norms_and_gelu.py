import pytest
from rewrite_kit import floats, gelu, graph, norm, rewritten

from onnxpress import rewrites
from onnxpress.graph.edit import GELU, RMS_NORM
from onnxpress.rewrites import cleanup, norms

FEED = {"x": 3 * floats(2, 8, 8)}
BY_TANH = """
    a = Pow(x, $3.0)  b = Mul(a, ${})  c = Add(x, b)  d = Mul(c, $0.7978845608)  e = Tanh(d)  f = Add(e, $1.0)
    g = Mul(x, $0.5)  y = Mul(g, f)
"""
ROOT = "s = Mul(x, x)  m = ReduceMean(s, $[2])  e = Add($0.001, m)  r = Sqrt(e)  "


def applied(body, module, outputs="", opset=18):
    return rewritten(graph("float[B,8,8] x", "float[B,8,8] y" + outputs, body, opset), cleanup, module)


@pytest.mark.parametrize(
    ("body", "operators"),
    [
        (norm("x", "y"), ["LayerNormalization"]),
        (norm("x", "h") + norm("h", "y"), ["LayerNormalization"] * 2),
        (norm("x", "h", axis=2) + norm("h", "y", axis=2), ["LayerNormalization"] * 2),
        (norm("x", "y", "rms"), [RMS_NORM, "Add"]),
        (ROOT + "i = Reciprocal(r)  y = Mul(x, i)", [RMS_NORM]),
        (ROOT + "i = Div($1.0, r)  u = Mul(i, x)  y = Mul(@gain(8), u)", [RMS_NORM]),
        (ROOT + "u = Div(x, r)  y = Mul(u, @gain(8,1))", [RMS_NORM, "Mul"]),
        ("o = ReduceMean(x, $[1])  c = Sub(x, o)" + norm("c", "y", "rms"), ["ReduceMean", "Sub", RMS_NORM, "Add"]),
    ],
)
def test_norms_are_recognised(body, operators):
    result = applied(body, norms)
    assert result.operators == operators
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    "body",
    [
        norm("x", "y", axis=1),
        norm("x", "y", "rms", axis=-2),
        norm("x", "y", axis="1,2"),
        ROOT.replace("Mul(x, x)", "Abs(x)") + "y = Div(x, r)",
        ROOT + "t = Tanh(x)  y = Div(t, r)",
        ROOT + "i = Div($2.0, r)  y = Mul(x, i)",
        ROOT + "y = Div(r, x)",
    ],
)
def test_what_is_nearly_a_norm_stays(body):
    result = applied(body, norms)
    assert not result.count(norms)
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (gelu("x", "y"), 18),
        ("a = Mul(x, $0.70710678)  b = Erf(a)  c = Add($1.0, b)  d = Mul($0.5, c)  y = Mul(x, d)", 18),
        (BY_TANH.format("0.044715"), 18),
        ("y = Gelu(x)", 20),
        ('y = Gelu<approximate="tanh">(x)', 20),
        ("h = Mul(x, $2.0)" + gelu("h", "y"), 18),
    ],
)
def test_gelu_is_recognised(body, opset):
    result = applied(body, rewrites.gelu, opset=opset)
    assert result.operators[-1] == GELU
    assert result.agrees(FEED)


@pytest.mark.parametrize(
    "body",
    [
        gelu("x", "y", root="1.42"),
        gelu("x", "y", half="0.501"),
        BY_TANH.format("0.045"),
        "t = Tanh(x)" + gelu("x", "y").replace("Mul(x,", "Mul(t,"),
    ],
)
def test_what_is_nearly_gelu_stays(body):
    result = applied(body, rewrites.gelu)
    assert not result.count(rewrites.gelu)
    assert result.agrees(FEED)
