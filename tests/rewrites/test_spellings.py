"""Einsums, parts of one product, other layouts, and biases made from the queries and keys."""

import pytest
from rewrite_kit import HIDE, RAGGED, attend, encoder, floats, graph, rewritten, text_feed

from onnxpress.graph.edit import ATTENTION
from onnxpress.rewrites import attention, cleanup, padding, row_pruning
from onnxpress.rewrites.attention_node import attention_at

TOKENS = ("float[B,S,8] y", "y = Identity(h)")
FIRST = ("float[B,8] y", "y = Gather<axis=1>(h, $0)")
X = {"x": floats(2, 5, 8)}
PAIRS = f"queries = Unsqueeze(real, $[1,3])  seen = And(queries, keys)  bias = Where(seen, $0.0, ${HIDE})"
# Each query scores every distance, and so does each key, as in DeBERTa.
DISTANCES = f"""
    far = Add(distance, $3)  near = Clip(far, $0, $6)  rows = Unsqueeze(batch, $[0])
    to = Concat<axis=0>(rows, $[2,1,1])  buckets = Expand(near, to)  bias = Where(keys, $0.0, ${HIDE})
"""
DISENTANGLED = """
    #qp = MatMul(#q, @#pk(2,4,7))  #c2p = GatherElements<axis=3>(#qp, buckets)
    #kp = MatMul(#k, @#pq(2,4,7))  #turned = GatherElements<axis=3>(#kp, buckets)
    #p2c = Transpose<perm=[0,1,3,2]>(#turned)  #both = Add(#c2p, #p2c)
"""


def einsum(equation, left, right, rank):
    arrays = {"a": floats(*left), "b": floats(*right, seed=2)}
    inputs = ", ".join(f"float[{','.join(map(str, array.shape))}] {name}" for name, array in arrays.items())
    output = f"float[{','.join(f'y{axis}' for axis in range(rank))}] y"
    result = rewritten(graph(inputs, output, f'y = Einsum<equation="{equation}">(a, b)'), cleanup)
    assert result.agrees(arrays)
    return result.operators


@pytest.mark.parametrize(
    "case",
    [
        ("bhid,bhjd->bhij", (2, 3, 4, 5), (2, 3, 6, 5), 4),
        ("b j h d, b i h d -> b i j h", (2, 4, 3, 5), (2, 6, 3, 5), 4),
        ("...id,...jd->...ij", (2, 3, 4, 5), (2, 1, 6, 5), 4),
        ("...d,de->...e", (2, 3, 5), (5, 4), 3),
        ("bid,dnh->binh", (2, 4, 5), (5, 3, 6), 4),
        ("binh,nhd->bid", (2, 4, 3, 6), (3, 6, 5), 3),
        ("bxyd,ed->ebyx", (2, 3, 4, 5), (6, 5), 4),
    ],
    ids=lambda case: case[0],
)
def test_an_einsum_that_is_one_product(case):
    operators = einsum(*case)
    assert "Einsum" not in operators
    assert operators.count("MatMul") == 1


@pytest.mark.parametrize(
    "case",
    [
        ("i,j->ij", (3,), (4,), 2),
        ("bd,bd->b", (3, 4), (3, 4), 1),
        ("iid,dj->ij", (3, 3, 4), (4, 5), 2),
        ("ikd,dj->ij", (3, 2, 4), (4, 5), 2),
        ("id,dj->ij", (3, 1), (4, 5), 2),
        ("id,dj", (3, 4), (4, 5), 2),
    ],
    ids=["outer", "dot", "diagonal", "summed on one side", "broadcast sum", "no output"],
)
def test_any_other_einsum_stays(case):
    assert einsum(*case) == ["Einsum"]


@pytest.mark.parametrize(
    ("target", "axis", "sliced"), [("0,0,2,4", 2, True), ("0,0,4,2", 3, False), ("0,-1,2,8", 2, False)]
)
def test_only_neighbouring_columns_become_slices(target, axis, sliced):
    body = f"""
        p = MatMul(x, @w(8,8))  v = Reshape(p, $[{target}])
        a = Gather<axis={axis}>(v, $0)  b = Gather<axis={axis}>(v, $-1)  y = Sub(a, b)
    """
    result = rewritten(graph("float[B,S,8] x", "float[B,T,N] y", body), cleanup)
    assert ("Gather" not in result.operators) == sliced
    assert result.agrees({"x": floats(2, 6, 8)})


@pytest.mark.parametrize(("starts", "split"), [((0, 4, 8), True), ((4, 0, 8), False), ((0, 0, 8), False)])
def test_slices_become_a_split_only_if_they_are_q_k_and_v_in_order(starts, split):
    body = "p = MatMul(x, @w(8,12))\n"
    body += "".join(f"{n} = Slice(p, $[{at}], $[{at + 4}], $[2])\n" for n, at in zip("qkv", starts, strict=True))
    body += "t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  weights = Softmax(s)  y = MatMul(weights, v)"
    result = rewritten(graph("float[B,S,8] x", "float[B,S,4] y", body), cleanup, attention)
    assert (result.count(attention), "Split" in result.operators) == (1, split)
    assert result.agrees(X)


@pytest.mark.parametrize(
    ("scores", "found"),
    [
        ("#h = Add(#scaled, @b(2,1,1))  #biased = Mul(#h, $2.0)", 2),
        ("#h = Sub(#scaled, @b(2,1,1))  #biased = Add(#h, bias)", 2),
        ("#h = Where(keys, #scaled, $-1.0e9)  #biased = Div(#h, $8.0)", 2),
        ("#h = Where(keys, #scaled, $-10000.0)  #biased = Div(#h, $10000.0)", 0),
        ("#biased = Sub(@b(2,1,1), #scaled)", 0),
        ("#h = Mul(#scores, @s(2,1,1))  #biased = Add(#h, bias)", 2),
        ("by_key# = Cast<to=1>(distance)  #h = Mul(#scores, by_key#)  #biased = Add(#h, bias)", 0),
    ],
    ids=["scaled bias", "subtracted", "scaled fill", "fill that shows", "negated", "scale by head", "scale by key"],
)
def test_arithmetic_on_scores(scores, found):
    result = rewritten(encoder(*TOKENS, scores=scores))
    assert result.count(attention) == found
    assert result.agrees(RAGGED, tokens=["y"], zeros=False)


@pytest.mark.parametrize(
    ("zeros", "found"),
    [("Where(flags, y_soft, $0.0)", 1), ("Where(others, y_soft, $0.0)", 0), ("Where(flags, $0.0, y_soft)", 0)],
    ids=["the same keys", "other keys", "the opposite keys"],
)
def test_weights_set_to_zero_after_the_softmax(zeros, found):
    body = attend("x", "y", f"#biased = Where(flags, #scaled, ${HIDE})").replace("Identity(y_soft)", zeros)
    result = rewritten(graph("float[2,5,8] x, bool[2,1,5,5] flags, bool[2,1,5,5] others", "float[2,5,8] y", body))
    assert result.count(attention) == found
    assert result.agrees(X | {"flags": floats(2, 1, 5, 5) > 0.5, "others": floats(2, 1, 5, 5, seed=3) > 0})


def test_a_mask_on_queries_too_leaves_no_bias():
    result = rewritten(encoder(*TOKENS, bias=PAIRS))
    assert [attention_at(node).bias for node in result.nodes(ATTENTION)] == [None, None]
    assert result.agrees(RAGGED, tokens=["y"])


def test_a_mask_on_queries_too_stays_if_padded_positions_are_to_be_kept():
    result = rewritten(encoder(*TOKENS, bias=PAIRS), keep_padding=True)
    assert [attention_at(node).bias is not None for node in result.nodes(ATTENTION)] == [True, True]
    assert result.agrees(RAGGED)


@pytest.mark.parametrize("head", [TOKENS, FIRST], ids=["tokens", "first"])
def test_a_bias_made_from_queries_and_keys(head):
    scores = DISENTANGLED + "#all = Add(#scaled, #both)  #biased = Add(#all, bias)"
    result = rewritten(encoder(*head, bias=DISTANCES, scores=scores))
    assert result.count(padding) == result.outcomes[padding.REWRITE].candidates > 0
    assert bool(result.count(row_pruning)) == (head is FIRST)
    assert result.agrees(RAGGED, text_feed("1"), text_feed("1100", "0000"), tokens=["y"] * (head is TOKENS))


@pytest.mark.parametrize("axis", [2, 3])
def test_a_bias_that_padding_reaches_keeps_its_tokens(axis):
    scores = DISENTANGLED + f"#sums = CumSum(#both, ${axis})  #all = Add(#scaled, #sums)  #biased = Add(#all, bias)"
    result = rewritten(encoder(*TOKENS, bias=DISTANCES, scores=scores))
    assert result.count(padding) < result.outcomes[padding.REWRITE].candidates
    assert result.agrees(RAGGED, tokens=["y"], zeros=False)


@pytest.mark.parametrize(("repeats", "dropped"), [("rows, $[1,1]", True), ("$[1], rows, $[1]", False)])
def test_a_table_repeated_for_each_row(repeats, dropped):
    body = f"""
        s = Shape(x)  rows = Slice(s, $[0], $[1])  repeats = Concat<axis=0>({repeats})
        tiled = Tile(@table(2,4,3), repeats)  apart = Reshape(tiled, $[-1,2,4,3])  y = MatMul(x, apart)
    """
    result = rewritten(graph("float[B,2,S,4] x", "float[B,2,S,3] y", body), cleanup)
    assert ("Tile" not in result.operators) == dropped
    assert result.agrees({"x": floats(3, 2, 5, 4)})


@pytest.mark.parametrize(
    "step",
    ["Add(x, @w(8))", "Add(x, by_row)", "Softmax<axis=0>(x)", "Softmax<axis=1>(x)", "CumSum(x, $0)"],
)
def test_tokens_before_the_batch(step):
    body = f"by_row = ReduceMean<keepdims=0>(x, $[0])  z = {step}  p = MatMul(z, @first(8,8))"
    body += """
        q = Transpose<perm=[1,0,2]>(p)  k = Transpose<perm=[1,2,0]>(p)  s = MatMul(q, k)  weights = Softmax(s)
        mixed = MatMul(weights, q)  back = Transpose<perm=[1,0,2]>(mixed)  y = Add(back, z)
    """
    result = rewritten(graph("float[S,B,8] x", "float[S,B,8] y", body), cleanup, attention)
    assert attention_at(*result.nodes(ATTENTION)).query.producer().op_type == "MatMul"
    assert result.agrees(X, {"x": floats(3, 3, 8)})


def test_a_position_picked_after_the_heads_are_split():
    head = """
        p = MatMul(h, @w(8,8))  split = Reshape(p, $[0,0,2,4])  by_head = Transpose<perm=[0,2,1,3]>(split)
        y = Gather<axis=2>(by_head, $[0,-1])  seen = Mul(by_head, queries)  z = ReduceSum<keepdims=0>(seen, $[2])
    """
    result = rewritten(encoder("float[B,2,2,4] y, float[B,2,4] z", "queries = Unsqueeze(flags, $[1,3])" + head))
    assert result.count(padding) == result.outcomes[padding.REWRITE].candidates > 0
    assert result.agrees(RAGGED)
