"""Attention as people write it in their own modules gets the same graph as BERT's does."""

import numpy as np
import onnx
import own_attention as own
import pytest
import torch
from rewrite_kit import RAGGED, rewritten, run, text_feed

from onnxpress.evaluation.checks import CLOSE_DB, output_db
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.edit import ATTENTION
from onnxpress.graph.layout import to_bytes
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.rewrites import attention, padding, row_pruning
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.targets import find_target

INPUTS = [InputSpec(name, np.dtype(np.int64), (BATCH, LENGTH)) for name in ("input_ids", "attention_mask")]
# One export holds several blocks, since exporting is what takes the time.
STACKS = {
    "nn.MultiheadAttention": lambda: [own.Multihead(True, need_weights=True), own.Multihead(False, need_weights=False)],
    "nn.TransformerEncoder": lambda: [own.Encoder(True, norm_first=False), own.Encoder(False, norm_first=True)],
    "scaled_dot_product_attention": lambda: map(own.Written, [own.sdpa_with_flags, own.sdpa_with_a_bias]),
    "einsum": lambda: map(own.Written, [own.fill_then_scale, own.einsum_on_pairs, own.keys_before_heads]),
    "products": lambda: map(
        own.Written, [own.masked_fill, own.additive, own.heads_in_the_batch, own.one_head, own.zeroed_after]
    ),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", STACKS)
def test_attention_is_recognised_and_padding_removed(name):
    torch.manual_seed(0)
    pooled = name == "nn.TransformerEncoder"
    runner = TorchRunner(own.Stack(STACKS[name](), pooled), INPUTS, ["y"])
    exported = runner.export({spec.name: np.ones((3, 7), np.int64) for spec in INPUTS}, 21).graph
    result = rewritten(onnx.load_from_string(to_bytes(exported)))

    assert result.count(attention) == len(runner.module.blocks)
    assert all(attention_at(node).bias is None and attention_at(node).packing for node in result.nodes(ATTENTION))
    assert result.count(padding) == result.outcomes[padding.REWRITE].candidates
    assert bool(result.count(row_pruning)) == pooled
    assert not {"Softmax", "Einsum"} & {*result.operators}
    if name != "einsum":  # there, one block has Q, K and V interleaved
        assert result.operators.count("Transpose") == 1  # of the real tokens' places
        assert len(result.nodes("Split")) == len(runner.module.blocks)
    for target in ("cpu", "portable"):
        lowered = result.lowered(find_target(target))
        for feed in (RAGGED, text_feed("1"), text_feed("1" * 30, "1" * 9 + "0" * 21)):
            assert output_db(runner(feed)["y"], run(lowered, feed, optimized=True)["y"], feed) > CLOSE_DB


def _seeing(pattern):
    """Attention over the keys that `pattern` leaves in a square of ones."""

    def attend(qkv, mask):
        length = mask.shape[1]
        seen = pattern(torch.ones(length, length)).bool() & mask.bool()[:, None, None, :]
        bias = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
        return own.joined(torch.nn.functional.scaled_dot_product_attention(*own.by_head(qkv), attn_mask=bias))

    return own.Written(attend)


def test_masks_that_are_cut_from_triangles_keep_their_edges():
    torch.manual_seed(0)
    patterns = [
        torch.tril,
        torch.triu,
        lambda ones: ones.tril(2),
        lambda ones: ones.tril().triu(-3),
        lambda ones: 1 - ones.triu(1),
        lambda ones: ones.tril(1).T,
        lambda ones: (ones.tril() * 1.5).long(),
    ]
    runner = TorchRunner(own.Stack(map(_seeing, patterns)), INPUTS, ["y"])
    exported = runner.export({spec.name: np.ones((3, 7), np.int64) for spec in INPUTS}, 21).graph
    result = rewritten(onnx.load_from_string(to_bytes(exported)))
    assert result.count(attention) == len(patterns)
    for target in ("cpu", "portable"):
        lowered = result.lowered(find_target(target))
        for feed in (RAGGED, text_feed("1"), text_feed("1" * 700, "1" * 9 + "0" * 691, "0" * 600 + "1" * 100)):
            assert output_db(runner(feed)["y"], run(lowered, feed, optimized=True)["y"], feed) > CLOSE_DB
