import numpy as np
import pytest
from rewrite_kit import HIDE, RAGGED, TEXT, attend, encoder, floats, graph, rewritten, text_feed

from onnxpress.graph.edit import ATTENTION
from onnxpress.rewrites import attention, cleanup, padding
from onnxpress.rewrites.attention_node import attention_at

TOKENS = ("float[B,S,8] y", "y = Identity(h)")
WHERE = f"  bias = Where(seen, $0.0, ${HIDE})"
WINDOW = "far = Abs(distance)  near = Less(far, ${})  seen = And(near, keys)" + WHERE
X = {"x": floats(2, 5, 8)}


def raised(proto):
    result = rewritten(proto, cleanup, attention)
    return result, [attention_at(node) for node in result.nodes(ATTENTION)]


@pytest.mark.parametrize(
    "bias",
    [
        "seen = Identity(keys)" + WHERE,
        "bias = Where(keys, $0.0, $-inf)",
        "m = Unsqueeze(flags, $[1,2])  gaps = Sub($1.0, m)  bias = Mul(gaps, $-10000.0)",
        "m = Unsqueeze(flags, $[1,2])  bias = Log(m)",
        "gaps = Equal(input_ids, $0)  m = Unsqueeze(gaps, $[1,2])  seen = Not(m)" + WHERE,
        "square = Unsqueeze(length, $[0])  to = Concat<axis=0>(square, square)  seen = Expand(keys, to)" + WHERE,
    ],
)
def test_a_plain_padding_mask_leaves_no_bias(bias):
    result, found = raised(encoder(*TOKENS, bias=bias))
    assert [(item.bias, item.real is not None, item.heads, item.scale) for item in found] == [(None, True, 2, 0.5)] * 2
    assert result.agrees(RAGGED)


@pytest.mark.parametrize(
    "bias",
    [
        pytest.param("m = Unsqueeze(flags, $[1,2])  bias = Mul(m, $0.0)", id="hides nothing"),
        pytest.param("seen = Unsqueeze(real, $[1,3])  bias = Where(seen, $0.0, $-6000.0)", id="hides queries"),
        pytest.param("bias = Where(keys, $0.0, $-2.0)", id="soft"),
        pytest.param("own = Equal(distance, $0)  seen = Or(own, keys)" + WHERE, id="padding sees itself"),
        pytest.param("sink = Equal(positions, $0)  seen = Or(sink, keys)" + WHERE, id="the first key always shows"),
        pytest.param("seen = Slice(keys, $[0], $[1], $[0])" + WHERE, id="one row's mask for all"),
    ],
)
@pytest.mark.parametrize("batch", ["B", "1", "4"])
def test_a_bias_that_does_not_hide_padded_keys_is_only_a_bias(bias, batch):
    result = rewritten(encoder(f"float[{batch},S,8] y", TOKENS[1], TEXT.replace("B", batch), bias))
    assert result.count(attention) == 2
    assert not result.count(padding) or ("Slice" in bias and batch == "1")
    feed = text_feed("001101") if batch == "1" else RAGGED
    assert result.agrees(feed, tokens=["y"], zeros=False)


@pytest.mark.parametrize("width", [2, 20, 100])
def test_a_sliding_window_keeps_its_bias(width):
    result = rewritten(encoder(*TOKENS, bias=WINDOW.format(width)))
    assert all(attention_at(node).bias is not None for node in result.nodes(ATTENTION))
    assert result.count(padding)
    assert result.agrees(text_feed("1" * 130, "0" * 5 + "1" * 120 + "0" * 5), tokens=["y"])


@pytest.mark.parametrize(
    "bias", ["bias = Log(m)", "gaps = Sub($1.0, m)  bias = Mul(gaps, $-10000.0)"], ids=["log", "linear"]
)
def test_a_mask_of_floats_may_weigh_its_keys(bias):
    inputs = "int64[B,S] input_ids, float[B,S] attention_mask"
    result = rewritten(encoder(*TOKENS, inputs, "m = Unsqueeze(attention_mask, $[1,2])  " + bias))
    feed = RAGGED | {"attention_mask": (RAGGED["attention_mask"] * [1, 0.3, 1, 0.5, 1, 0.9]).astype(np.float32)}
    assert result.agrees(feed, tokens=["y"], zeros=False)


def test_a_mask_that_all_rows_share_is_not_a_padding_mask():
    proto = encoder(*TOKENS, "int64[B,S] input_ids, int64[1,S] attention_mask")
    assert rewritten(proto).agrees(RAGGED | {"attention_mask": np.array([[1, 1, 0, 1, 0, 0]])})


@pytest.mark.parametrize(
    ("inputs", "bias"),
    [
        (TEXT, "before = Greater(distance, $0)  seen = And(before, keys)"),
        (TEXT, "seen = Greater(distance, $0)"),
        (TEXT + ", bool[B,1,S,S] pair_mask", "seen = Identity(pair_mask)"),
    ],
    ids=["with padding", "without padding", "from an input"],
)
def test_a_query_that_sees_no_key_still_gets_zeros(inputs, bias):
    result = rewritten(encoder(*TOKENS, inputs, bias + "  bias = Where(seen, $0.0, $-inf)", guard=True))
    assert result.count(attention) == 2
    assert result.agrees(RAGGED | {"pair_mask": floats(4, 1, 6, 6) > 0.8}, tokens=["y"], zeros=False)


def test_an_ordinary_causal_mask_needs_no_guard():
    bias = "before = GreaterOrEqual(distance, $0)  seen = And(before, keys)  bias = Where(seen, $0.0, $-inf)"
    result = rewritten(encoder("float[B,8] y", "y = Gather<axis=1>(h, $-1)", bias=bias, guard=True))
    assert all(reader.op_type == "MatMul" for node in result.nodes(ATTENTION) for reader in node.successors())
    assert result.agrees(text_feed("1110", "0011", "0000"))


@pytest.mark.parametrize(
    ("outputs", "options"),
    [
        pytest.param(", float[B,2,S,S] y_scores", {}, id="scores are an output"),
        pytest.param(", float[B,2,S,S] y_soft", {}, id="weights are an output"),
        pytest.param(", float[B,2,S,S] y_soft", {"guard": True}, id="guarded weights are an output"),
        pytest.param("", {"axis": 2}, id="softmax over the queries"),
        pytest.param("", {"scores": "#biased = Tanh(#scaled)"}, id="capped scores"),
        pytest.param("", {"scores": "#biased = Mul(#scaled, $-1.0)"}, id="a negative scale"),
    ],
)
def test_what_is_not_attention_stays(outputs, options):
    body = attend("x", "y", **{"scores": "#biased = Identity(#scaled)"} | options)
    result, found = raised(graph("float[B,S,8] x", "float[B,S,8] y" + outputs, body))
    assert not found
    assert result.agrees(X)


@pytest.mark.parametrize(
    "scores",
    [
        "kt = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, kt)",
        "half = Mul(q, $0.5)  kt = Transpose<perm=[0,2,1]>(half)  s = MatMul(half, kt)",
        "t = Transpose<perm=[0,2,1]>(x)  kt = Div(t, $3.0)  q2 = Mul($0.5, q)  s = MatMul(q2, kt)",
    ],
)
def test_one_head_without_an_axis_of_its_own(scores):
    body = f"q = MatMul(x, @w(8,8))  {scores}  p = Softmax(s)  y = MatMul(p, x)"
    result, found = raised(graph("float[B,S,8] x", "float[B,S,8] y", body))
    assert [item.heads for item in found] == [1]
    assert result.agrees(X)


def test_heads_folded_into_the_batch():
    body = """
        p = MatMul(h, @w(8,8))  split = Reshape(p, $[0,0,2,4])  by_head = Transpose<perm=[0,2,1,3]>(split)
        n = Unsqueeze(length, $[0])  to = Concat<axis=0>($[-1], n, $[4])  q = Reshape(by_head, to)
        kt = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, kt)  each = Expand(bias, $[1,2,1,1])
        flat = Concat<axis=0>($[-1,1], n)  folded = Reshape(each, flat)  b = Add(s, folded)  soft = Softmax(b)
        mixed = MatMul(soft, q)  back = Concat<axis=0>($[-1,2], n, $[4])  apart = Reshape(mixed, back)
        t = Transpose<perm=[0,2,1,3]>(apart)  y = Reshape(t, $[0,0,8])
    """
    result = rewritten(encoder(TOKENS[0], body))
    assert result.count(attention) == 3
    assert result.agrees(RAGGED, tokens=["y"])


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("shared_heads", [4, 2])
@pytest.mark.parametrize(
    ("attributes", "mask"), [("", ""), ("is_causal=1,", ""), ("scale=0.3,", "bool"), ("is_causal=1,", "float")]
)
def test_the_standard_operator(rank, shared_heads, attributes, mask):
    def shape(heads, size, batch="B", length="S"):
        return [batch, length, heads * size] if rank == 3 else [batch, heads, length, size]

    sizes = {"q": (4, 2), "k": (shared_heads, 2), "v": (shared_heads, 3), "y": (4, 3)}
    *inputs, output = (f"float[{','.join(map(str, shape(*size)))}] {name}" for name, size in sizes.items())
    attributes += f"q_num_heads=4, kv_num_heads={shared_heads}" if rank == 3 else "softcap=0.0"
    body = f"y = Attention<{attributes}>(q, k, v{', mask' * bool(mask)})"
    result, found = raised(graph(", ".join(inputs + [f"{mask}[B,1,S,S] mask"] * bool(mask)), output, body, opset=23))
    feed = {name: floats(*shape(*sizes[name], 2, 5), seed=seed) for seed, name in enumerate("qkv")}
    bias = floats(2, 1, 5, 5)
    assert [item.heads for item in found] == [4]
    assert result.agrees(feed | {"mask": (bias > 0) | np.eye(5, dtype=bool) if mask == "bool" else bias})


@pytest.mark.parametrize(
    ("outputs", "node"),
    [
        ("", "y = Attention<softcap=2.0>(x, x, x)"),
        (", float[B,2,T,4] k, float[B,2,T,4] v", 'y, k, v = Attention(x, x, x, "", x, x)'),
    ],
)
def test_the_standard_operator_stays_if_it_does_more(outputs, node):
    result, found = raised(graph("float[B,2,S,4] x", "float[B,2,S,4] y" + outputs, node, opset=23))
    assert not found
    assert result.outcomes[attention.REWRITE].candidates == 1
    assert result.agrees({"x": floats(2, 2, 5, 4)})


@pytest.mark.parametrize("by_position", [False, True])
def test_the_standard_rotation_is_packed_unless_it_reads_a_table(by_position):
    angles = "steps = Unsqueeze(places, $[2])  turns = Cast<to=1>(steps)"
    if by_position:
        angles = "steps = Unsqueeze(positions, $[1])  turns = Cast<to=1>(steps)"
    between = f"""
        places = CumSum<exclusive=1>(attention_mask, $1)  {angles}  angles = Mul(turns, @speeds(2))
        cos = Cos(angles)  sin = Sin(angles)
        h1b = RotaryEmbedding<num_heads=2>(h1a, cos, sin{", places" * by_position})
    """
    proto = encoder(*TOKENS, between=between)
    proto.opset_import[0].version = 23
    result = rewritten(proto)
    assert (result.count(padding) == 8) != by_position
    assert result.agrees(RAGGED, tokens=["y"])
