import pytest
from rewrite_kit import graph, loaded

from onnxpress.graph.ports import BATCH, LENGTH, input_specs


def lengths(inputs):
    proto = graph(inputs, "float[2] y", "y = Neg(@w(2))")
    return [spec.shape for spec in input_specs(loaded(proto))]


def test_the_text_inputs_share_their_lengths():
    assert lengths("int64[a,b] input_ids, int64[?,?] attention_mask") == [(BATCH, LENGTH)] * 2


def test_a_cache_makes_the_mask_longer():
    ids, mask, past = lengths("int64[b,s] input_ids, int64[b,total] attention_mask, float[b,2,p,4] past_key")
    assert ids[0] == mask[0] == past[0]
    assert len({ids[1], mask[1], past[2]}) == 3


@pytest.mark.parametrize(
    ("inputs", "axis", "equal"),
    [
        ("int64[b,s] input_ids, int64[b,2] positions", 0, True),
        ("int64[b,s] input_ids, bool[b,s,s] pair_mask", 1, True),
        ("float[b,s,8] inputs_embeds, int64[b,s] attention_mask", 1, True),
        ("int64[texts,s] input_ids, float[batch_size,8] images", 0, False),
        ("int64[batch_size,s] input_ids, float[batch_size,3,8,8] pixel_values", 0, False),
        ("int64[b,source] input_ids, int64[b,sequence_length] target", 1, False),
        ("int64[b,sequence_length] input_ids, int64[b,sequence_length] decoder_input_ids", 1, False),
        ("float[n,n] left, float[n,n] right", 1, False),
    ],
)
def test_lengths_are_equal_only_where_they_must_be(inputs, axis, equal):
    first, second = lengths(inputs)
    assert (first[axis] == second[axis]) == equal


def test_ids_are_limited_by_the_table_that_they_index():
    proto = graph("int32[B,S] ids", "float[B,S,4] y", "wide = Cast<to=7>(ids)  y = Gather(@table(11,4), wide)")
    assert [spec.limit for spec in input_specs(loaded(proto))] == [11]
