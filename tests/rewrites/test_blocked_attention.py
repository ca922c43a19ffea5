import onnx
import pytest
from rewrite_kit import CAUSAL, HIDE, encoder, rewritten, text_feed

from onnxpress.graph.ports import LONGEST_KEY
from onnxpress.rewrites.lowering.blocked_attention import LONGEST_UNBLOCKED
from onnxpress.targets import CPU, TARGETS

TOKENS = ("float[B,S,8] y", "y = Identity(h)")
WHERE = f"  bias = Where(seen, $0.0, ${HIDE})"
BIASES = {
    "window": "far = Abs(distance)  near = Less(far, $70)  seen = And(near, keys)" + WHERE,
    "distance": "far = Abs(distance)  f = Cast<to=1>(far)  slope = Mul(f, $-0.01)"
    f"  padding = Where(keys, $0.0, ${HIDE})  bias = Add(slope, padding)",
    "causal": CAUSAL,
    "padding": "seen = Identity(keys)" + WHERE,
}
LONG = LONGEST_UNBLOCKED + 77


def is_blocked(result, target):
    """Whether the graph compares a length with the limit."""
    graph = result.lowered(target).graph
    limits = {
        t.name for t in graph.initializer if onnx.numpy_helper.to_array(t).ravel().tolist() == [LONGEST_UNBLOCKED]
    }
    return any(node.op_type == "LessOrEqual" and node.input[1] in limits for node in graph.node)


@pytest.mark.parametrize("keep_padding", [False, True])
@pytest.mark.parametrize("bias", BIASES)
def test_a_long_input_gives_the_originals_answer(bias, keep_padding):
    result = rewritten(encoder(*TOKENS, bias=BIASES[bias]), keep_padding=keep_padding)
    feed = text_feed("1" * LONG, "1" * 300 + "0" * (LONG - 300))
    assert result.agrees(feed, text_feed("1110"), tokens=["y"], zeros=False)


def test_only_what_could_need_blocks_gets_them():
    result = rewritten(encoder(*TOKENS, bias=BIASES["window"]))
    assert [is_blocked(result, target) for target in TARGETS] == [not target.on_gpu for target in TARGETS]
    assert not is_blocked(rewritten(encoder(*TOKENS, bias=BIASES["padding"])), CPU)
    result.model.metadata_props[LONGEST_KEY] = "512"
    assert not is_blocked(result, CPU)
