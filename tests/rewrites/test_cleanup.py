import pytest
from rewrite_kit import floats, graph, rewritten

from onnxpress.rewrites import cleanup

FEEDS = [{"x": floats(*shape, 8)} for shape in [(2, 5), (1, 1), (3, 12)]]
SHAPE = "s = Shape(h)  b = Slice(s, $[0], $[1])  n = Slice(s, $[1], $[2])  "
# By part of clean-up: nodes from `h` to `z`, the shape of `z`, and the operators that must be left.
CASES = {
    "constants: arithmetic": ("c = Exp(@w(8))  z = Add(h, c)", "B,S,8", "Add"),
    "constants: a transposed weight": ("c = Transpose(@w(3,8))  z = MatMul(h, c)", "B,S,3", "MatMul"),
    "constants: a weight read both ways": (
        "c = Transpose(@w(200,100))  p = MatMul(h, @v(8,100))  q = MatMul(p, c)  z = MatMul(q, w)",
        "B,S,100",
        "MatMul MatMul MatMul Transpose",
    ),
    "constants: a result that would grow": (
        "c = Expand(@w(8,1), $[8,4000])  z = MatMul(h, c)",
        "B,S,4000",
        "Expand MatMul",
    ),
    "no-ops: neutral numbers": ("a = Add($0.0, h)  m = Mul(a, $1.0)  z = Div(m, $1.0)", "B,S,8", ""),
    "no-ops: copies": (
        "a = Cast<to=1>(h)  d = Dropout(a)  e = Expand(d, $[1,1,8])  z = Concat<axis=0>(e)",
        "B,S,8",
        "",
    ),
    "no-ops: a whole slice": ("z = Slice(h, $[0], $[9223372036854775807], $[1])", "B,S,8", ""),
    "no-ops: a slice that may cut": ("z = Slice(h, $[0], $[6], $[1])", "B,T,8", "Slice"),
    "no-ops: a reversal": ("z = Slice(h, $[-1], $[-9], $[2], $[-1])", "B,S,8", "Slice"),
    "no-ops: a neutral number on the left": ("z = Sub($0.0, h)", "B,S,8", "Sub"),
    "no-ops: no padding": ("z = Pad(h, $[0,0,0,0,0,0])", "B,S,8", ""),
    "no-ops: a shift": ("z = Pad(h, $[0,0,1,0,0,-1])", "B,S,8", "Pad"),
    "no-ops: the last of all": (SHAPE + "m = Neg(n)  z = Slice(h, m, $[9223372036854775807], $[1])", "B,S,8", ""),
    "no-ops: a length cut and padded again": (
        "c = Slice(h, $[0], $[-1], $[1])  p = Pad(c, $[0,1,0,0,0,0])  s = Shape(h)  z = Reshape(p, s)",
        "B,S,8",
        "Pad Slice",
    ),
    "no-ops: a length cut and padded further": (
        "c = Slice(h, $[0], $[-1], $[1])  p = Pad(c, $[0,2,0,0,0,0])  s = Shape(p)  z = Expand(p, s)",
        "B,T,8",
        "Pad Slice",
    ),
    "constants: a small result of a large step": (
        "c = MatMul(@w(200,2), @v(2,200))  r = ReduceMean(c)  z = Add(h, r)",
        "B,S,8",
        "Add",
    ),
    "no-ops: twins": ("a = Relu(h)  c = Relu(h)  z = Mul(a, c)", "B,S,8", "Mul Relu"),
    "no-ops: not twins": ("a = Elu<alpha=2.0>(h)  c = Elu<alpha=3.0>(h)  z = Mul(a, c)", "B,S,8", "Elu Elu Mul"),
    "lengths: a target": (SHAPE + "t = Concat<axis=0>(b, n, $[2,4])  z = Reshape(h, t)", "B,S,2,4", "Reshape"),
    "lengths: a product": (SHAPE + "m = Mul(b, n)  t = Concat<axis=0>(m, $[8])  z = Reshape(h, t)", "T,8", "Reshape"),
    "lengths: a fixed one": ("s = Shape(h)  w = Gather(s, $2)  f = Cast<to=1>(w)  z = Div(h, f)", "B,S,8", "Div"),
    "sequences: listed sizes": ("q = SplitToSequence<axis=2>(h, $[3,5])  z = SequenceAt(q, $1)", "B,S,5", "Slice"),
    "sequences: a short last part": ("q = SplitToSequence<axis=-1>(h, $3)  z = SequenceAt(q, $-1)", "B,S,2", "Slice"),
    "sequences: a free length": (
        "q = SplitToSequence<axis=1>(h, $3)  z = SequenceAt(q, $-1)",
        "B,T,8",
        "SequenceAt SplitToSequence",
    ),
    "products: Gemm": (
        SHAPE + "f = Reshape(h, $[-1,8])  g = Gemm<transB=1>(f, @w(3,8), @c(3))  t = Concat<axis=0>(b, n, $[3])"
        "  z = Reshape(g, t)",
        "B,S,3",
        "Add MatMul",
    ),
    "products: a scaled Gemm": ("f = Reshape(h, $[-1,8])  z = Gemm<alpha=2.0>(f, @w(8,3))", "T,3", "Gemm Reshape"),
    "products: regrouped rows": ("f = Reshape(h, $[-1,4])  z = MatMul(f, @w(4,3))", "T,3", "MatMul Reshape"),
    "flattening: a softmax": (
        "s = Shape(h)  f = Flatten<axis=2>(h)  p = Softmax(f)  z = Reshape(p, s)",
        "B,S,8",
        "Softmax",
    ),
    "flattening: a softmax over two axes": ("f = Flatten<axis=1>(h)  z = Softmax(f)", "B,T", "Flatten Softmax"),
    "flattening: a softmax over the rows": ("f = Flatten<axis=2>(h)  z = Softmax<axis=0>(f)", "T,8", "Flatten Softmax"),
    "views: there and back": (
        "a = Reshape(h, $[0,0,2,4])  t = Transpose<perm=[0,2,1,3]>(a)  u = Transpose<perm=[0,2,1,3]>(t)"
        "  z = Reshape(u, $[0,0,8])",
        "B,S,8",
        "",
    ),
    "views: two transposes": ("t = Transpose<perm=[1,0,2]>(h)  z = Transpose<perm=[0,2,1]>(t)", "S,8,B", "Transpose"),
    "views: a shuffle": (
        "a = Reshape(h, $[0,0,2,4])  t = Transpose<perm=[0,1,3,2]>(a)  z = Reshape(t, $[0,0,8])",
        "B,S,8",
        "Reshape Reshape Transpose",
    ),
}


def cleaned(body, shape):
    return rewritten(graph("float[B,S,8] x", f"float[{shape}] y", f"h = Sin(x)  {body}  y = Cos(z)"), cleanup)


@pytest.mark.parametrize(("body", "shape", "left"), CASES.values(), ids=CASES)
def test_what_is_left(body, shape, left):
    result = cleaned(body, shape)
    assert sorted(result.operators) == sorted(["Sin", "Cos", *left.split()])
    assert result.agrees(*FEEDS)


@pytest.mark.parametrize(
    "measured",
    [
        "t = Slice(@table(8,2), $[0], n)",
        "short = Sub(n, $[3])  t = Slice(@table(20,2), $[0], short)",
        "one = Squeeze(n)  t = Range(one, $0, $1)",
        "one = Squeeze(n)  t = Range($3, one, $1)",
        "u = Transpose<perm=[1,0,2]>(h)  t = Slice(u, $[1], $[9223372036854775807])",
    ],
    ids=["past a table's end", "a negative end", "an empty range", "a range that may be empty", "all but one"],
)
def test_lengths_that_are_clamped_are_measured_as_the_model_runs(measured):
    body = SHAPE + measured + "  got = Shape<end=1>(t)  f = Cast<to=1>(got)  z = Add(h, f)"
    assert cleaned(body, "B,S,8").agrees(*FEEDS)


def test_a_shape_that_is_sliced_by_steps_without_axes_is_not_taken_in_order():
    body = 's = Shape(h)  r = Slice(s, $[0], $[3], "", $[2])  k = Gather(r, $[1])  f = Cast<to=1>(k)  z = Add(h, f)'
    assert cleaned(body, "B,S,8").agrees(*FEEDS)


def test_random_numbers_are_neither_folded_nor_merged():
    body = "a = RandomUniform<shape=[8]>()  c = RandomUniform<shape=[8]>()  z = Sum(h, a, c)"
    assert cleaned(body, "B,S,8").operators.count("RandomUniform") == 2


def test_outputs_that_are_copies_keep_their_names():
    outputs = "float[B,S,8] a, float[B,S,8] b, float[B,S,8] c, float[B,S,8] d, float[8] e, int64[3] f"
    body = "a = Identity(x)  b = Relu(x)  c = Relu(x)  d = Identity(b)  e = Neg(@w(8))  f = Shape(b)"
    assert rewritten(graph("float[B,S,8] x", outputs, body), cleanup).agrees(*FEEDS)


def test_a_value_that_a_branch_reads_survives():
    body = """
        copy = Identity(h)  total = ReduceSum<keepdims=0>(h)  positive = Greater(total, $0.0)
        z = If(positive) <then_branch = yes () => (float[B,S,8] p) { p = Neg(copy) },
                          else_branch = no () => (float[B,S,8] q) { q = Mul(copy, @w(8)) }>
    """
    assert cleaned(body, "B,S,8").agrees(*FEEDS)
