"""Rotary embeddings, grouped heads and causal masks, on graphs written by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rewrite_kit import CAUSAL, PADDING_BIAS, RAGGED, angles, attend, decoder, grouped, rewritten, run, text_feed

from onnxpress.graph.edit import kind
from onnxpress.graph.ports import LONGEST_KEY
from onnxpress.rewrites import causality, grouped_heads, rotary, scales, shared_prefixes
from onnxpress.targets import CPU


def test_rotary_embeddings_become_one_node():
    result = rewritten(decoder(attend("x", "y", rotary=True), before=angles()))
    assert result.count(rotary) == 2 and "Neg" not in result.operators and result.agrees(RAGGED, tokens=["y"])


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (angles("other"), ("", "")),
        (angles(), ("Neg(", "Abs(")),
        (angles(), ("$[0], $[2], $[3]", "$[1], $[3], $[3]")),
    ],
    ids=["halves at different angles", "no sign", "other columns"],
)
def test_what_only_looks_like_a_rotation_is_left(before, change):
    result = rewritten(decoder(attend("x", "y", rotary=True).replace(*change), before=before))
    assert result.count(rotary) == 0 and result.agrees(RAGGED, tokens=["y"])


@pytest.mark.parametrize("keep_padding", [False, True])
def test_shared_heads_are_not_copied(keep_padding):
    result = rewritten(decoder(grouped(2)), keep_padding=keep_padding)
    assert result.count(grouped_heads) == 1 and result.agrees(RAGGED, tokens=["y"], zeros=not keep_padding)


@pytest.mark.parametrize(("factors", "count"), [([2, 2, 3, 3], 1), ([2, 3, 2, 3], 0)])
def test_a_scale_folds_through_shared_heads_only_if_they_share_it(factors, count):
    numbers = ",".join(f"{factor}.0" for factor in factors for _ in range(8))
    result = rewritten(
        decoder(grouped(2).replace("out = MatMul(joined", f"s = Mul(joined, $[{numbers}])  out = MatMul(s"))
    )
    assert result.count(scales) == count and result.agrees(RAGGED, tokens=["y"])


def test_heads_shared_in_another_order_are_left():
    result = rewritten(decoder(grouped(1)))
    assert result.count(grouped_heads) == 0 and result.agrees(RAGGED, tokens=["y"])


def test_a_causal_bias_gives_way_to_a_causal_kernel():
    result = rewritten(decoder(grouped(2)))
    result.model.metadata_props[LONGEST_KEY] = "512"  # a longer input goes by blocks, which have their own bias
    lowered = str(result.lowered(CPU))
    assert result.count(causality) == 1 and "GroupQueryAttention" in lowered and "GreaterOrEqual" not in lowered


@pytest.mark.parametrize(
    "bias",
    [
        CAUSAL.replace(
            "seen = And(earlier,", "near = Less(distance, $40)  both = And(earlier, near)  seen = And(both,"
        ),
        CAUSAL.replace("$0)", "$-1)"),
        CAUSAL.replace("$0.0", "slope").replace("earlier =", "slope = Cast<to=1>(distance)  earlier ="),
    ],
    ids=["a window", "one token ahead", "a slope"],
)
def test_a_bias_that_does_more_is_kept(bias):
    result = rewritten(decoder(grouped(2), bias))
    assert result.count(causality) == 0 and result.agrees(RAGGED, text_feed("1" * 60), tokens=["y"])


def test_a_position_that_may_be_padding_keeps_the_bias():
    layers = grouped(2).replace("y =", "h =") + attend("h", "top")
    result = rewritten(decoder(layers, outputs="float[B,8] last", head="last = Gather<axis=1>(top, $-1)"))
    assert result.count(causality) == 0 and result.agrees(text_feed("111111", "111000", "000011"))


@pytest.fixture(scope="module")
def sharing():
    """Its angles go by column, so rows that are padded differently are not alike."""
    layers = grouped(2).replace("y =", "h =") + attend("h", "y", rotary=True)
    return rewritten(decoder(layers, before=angles()))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([0, 1, 1, 1, 2]), min_size=6, max_size=6), min_size=1, max_size=6))
def test_rows_that_begin_alike_get_their_own_answers(sharing, rows):
    ids = np.array([*rows, rows[0], rows[0], [*rows[0][:3], 2, 0, 0]])
    assert sharing.count(shared_prefixes) == 2
    assert sharing.agrees({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}, tokens=["y"])


def test_a_shared_prefix_is_computed_once(sharing):
    lowered = sharing.lowered(CPU)
    lowered.graph.output.add().name = next(n for n in sharing.model.graph if kind(n) == "MatMul").inputs[0].name
    ids = np.array([[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 6, 4], [7, 2, 6, 4]])
    *_, embedded = run(lowered, {"input_ids": ids, "attention_mask": np.ones_like(ids)}).values()
    assert embedded.shape[1] == 4 + 1 + 2 + 4


def test_tokens_that_see_later_ones_share_nothing():
    assert rewritten(decoder(grouped(2), PADDING_BIAS)).count(shared_prefixes) == 0
