import numpy as np
import pytest
from rewrite_kit import (
    EMBED,
    KEYS,
    PADDING_BIAS,
    RAGGED,
    TEXT,
    attend,
    encoder,
    floats,
    graph,
    rewritten,
    text_feed,
)

from onnxpress.rewrites import padding

EMPTY_ROW = text_feed("1100", "0000", "0101")
MEAN = "sum = ReduceSum<keepdims=0>({}, $[1])  y = MatMul(sum, @head(8,3))"


def share(result):
    outcome = result.outcomes[padding.REWRITE]
    return outcome.count, outcome.candidates


def test_token_outputs_are_zero_at_padding():
    result = rewritten(encoder("float[B,S,8] h, float[B,S] y", "y = ReduceMax<keepdims=0>(h, $[2])"))
    assert share(result) == (8, 8)
    assert result.agrees(RAGGED, EMPTY_ROW, text_feed("1"), text_feed("00", "00"), tokens=["h", "y"])


def test_keep_padding_keeps_the_answers_there():
    result = rewritten(encoder("float[B,S,8] h", ""), keep_padding=True)
    assert not result.count(padding)
    assert result.agrees(RAGGED)


@pytest.mark.parametrize(
    "head",
    [
        "kept = Mul(h, weights)" + MEAN.format("kept"),
        "r = Unsqueeze(real, $[2])  kept = Where(r, h, $0.5)" + MEAN.format("kept"),
        "r = Unsqueeze(real, $[2])  gaps = Not(r)  kept = Where(gaps, $0.5, h)" + MEAN.format("kept"),
        "row = Unsqueeze(flags, $[1])  kept = MatMul(row, h)" + MEAN.format("kept"),
        "kept = Gather<axis=1>(h, $[0,-1])" + MEAN.format("kept"),
    ],
)
def test_pooling_that_ignores_or_picks_padding(head):
    result = rewritten(encoder("float[B,3] y", head))
    assert share(result)[0] == share(result)[1] > 0
    assert result.agrees(RAGGED, EMPTY_ROW)


@pytest.mark.parametrize(
    "head",
    [
        pytest.param(MEAN.format("h"), id="unmasked"),
        pytest.param("r = Unsqueeze(real, $[2])  kept = Where(r, $0.5, h)" + MEAN.format("kept"), id="padding only"),
        pytest.param("kept = Add(h, weights)" + MEAN.format("kept"), id="the mask is added"),
        pytest.param("p = Softmax<axis=1>(h)  kept = Mul(p, weights)" + MEAN.format("kept"), id="softmax first"),
        pytest.param("c = CumSum(h, $1)  kept = Mul(c, weights)" + MEAN.format("kept"), id="running sum first"),
    ],
)
def test_pooling_that_padding_reaches_keeps_every_token(head):
    result = rewritten(encoder("float[B,3] y", head))
    assert not result.count(padding)
    assert result.agrees(RAGGED)


@pytest.mark.parametrize(
    "between",
    [
        "t = Transpose<perm=[0,2,1]>(h1a)  c = Conv<pads=[1,1]>(t, @kernel(8,8,3))  h1b = Transpose<perm=[0,2,1]>(c)",
        "m = ReduceMean(h1a, $[1])  h1b = Sub(h1a, m)",
        "m = ReduceMean(h1a, $[0])  h1b = Sub(h1a, m)",
        "h1b = CumSum<reverse=1>(h1a, $1)",
    ],
    ids=["convolution", "mean of a row", "mean of the batch", "running sum"],
)
def test_what_feeds_a_mixing_of_positions_is_not_packed(between):
    result = rewritten(encoder("float[B,S,8] h", "", between=between))
    assert share(result) == (6, 8)  # all of the second layer, and the keys and values of the first
    assert result.agrees(RAGGED, tokens=["h"])


@pytest.mark.parametrize(
    "between",
    [
        "m = Cast<to=1>(input_ids)  top = ReduceMax(m, $[1])  row = Unsqueeze(top, $[2])  h1b = Div(h1a, row)",
        "first = Slice(h1a, $[0], $[1], $[1])  h1b = Add(h1a, first)",
        "h1b = Mul(h1a, weights)",
        "a, b = Split<axis=2, num_outputs=2>(h1a)  h1b = Concat<axis=2>(b, a)",
        "t = Transpose<perm=[1,0,2]>(h1a)  u = MatMul(t, @turned(8,8))  h1b = Transpose<perm=[1,0,2]>(u)",
        "n = Transpose<perm=[0,2,1]>(h1a)  u = MatMul(@left(8,8), n)  h1b = Transpose<perm=[0,2,1]>(u)",
        "h1b, mean = LayerNormalization(h1a, @gain(8))",
    ],
)
def test_other_layouts_between_layers(between):
    result = rewritten(encoder("float[B,S,8] h", "", between=between))
    assert result.count(padding) >= 4
    assert result.agrees(RAGGED, tokens=["h"])


@pytest.mark.parametrize(
    "head",
    [
        "kept = Mul(h, weights)  sum = ReduceSum<keepdims=0>(kept, $[1])  y = MatMul(sum, @head(8,6))",
        "cls = Gather<axis=1>(h, $0)  y = MatMul(cls, @head(8,6))",
    ],
)
def test_a_width_that_equals_the_fixed_length_is_not_taken_for_it(head):
    result = rewritten(encoder("float[B,6] y", head, TEXT.replace("S", "6")))
    assert result.count(padding)
    assert result.agrees(RAGGED)


@pytest.mark.parametrize("length", ["6", "S"])
@pytest.mark.parametrize("shared", ["", "placed"])
def test_queries_of_another_sequence_of_the_same_length_are_all_answered(length, shared):
    body = EMBED + KEYS + PADDING_BIAS + "placed = Tanh(@places(1,1,8))  memory = Add(x, placed)"
    body += f"  queries = Sum(other{', placed' * bool(shared)})" + attend("queries", "y", source="memory")
    inputs = TEXT + ", float[B,S,8] other"
    inputs = inputs.replace("B", "batch_size").replace("S", length.replace("S", "sequence_length"))
    result = rewritten(graph(inputs, "float[B,S,8] y", body))
    assert result.agrees(RAGGED | {"other": floats(4, 6, 8)})


def test_a_position_that_comes_from_masked_arithmetic():
    head = """
        next = Add(input_ids, $1)  ranks = Mul(next, attention_mask)  top = ArgMax<axis=1>(ranks)
        narrow = Unsqueeze(top, $[2])  wide = Expand(narrow, $[1,1,8])  y = GatherElements<axis=1>(h, wide)
    """
    result = rewritten(encoder("float[B,1,8] y", head))
    assert result.count(padding)
    assert result.agrees(RAGGED)


def test_a_position_that_the_model_picks_may_be_padding():
    head = """
        score = MatMul(h, @judge(8,1))  narrow = ArgMax<axis=1>(score)  wide = Expand(narrow, $[1,1,8])
        y = GatherElements<axis=1>(h, wide)
    """
    assert rewritten(encoder("float[B,1,8] y", head)).agrees(RAGGED)


def test_two_towers_each_lose_their_own_padding():
    def tower(name):
        return f"""
            {name}_real = Cast<to=9>({name}_mask)  {name}_keys = Unsqueeze({name}_real, $[1,2])
            {name}_bias = Where({name}_keys, $0.0, $-1.0e9)
            {attend(name, f"{name}_h", f"#biased = Add(#scaled, {name}_bias)")}
            {name}_y = Gather<axis=1>({name}_h, $0)
        """

    inputs = "float[B,S,8] a, int64[B,S] a_mask, float[B,T,8] b, int64[B,T] b_mask"
    result = rewritten(graph(inputs, "float[B,8] y", tower("a") + tower("b") + "y = Mul(a_y, b_y)"))
    masks = {"a_mask": np.array([[1, 1, 0], [0, 1, 1]]), "b_mask": np.array([[1, 0, 0, 0], [1, 1, 1, 1]])}
    assert share(result) == (4, 4)
    assert result.agrees(masks | {"a": floats(2, 3, 8), "b": floats(2, 4, 8)})
