"""What CUDA and DirectML demand of MultiHeadAttention, held against the shapes that its inputs take on the CPU.

The demands are those of ONNX Runtime's `cuda/bert/multihead_attention.cc` and `DmlOperatorMultiHeadAttention.cpp`.
"""

import itertools

import numpy as np
import onnx
import pytest
from rewrite_kit import CAUSAL, HIDE, PADDING_BIAS, TEXT, attend, decoder, encoder, graph, grouped, rewritten, run
from tiny_models import save_decoder, save_t5

import onnxpress
from onnxpress.precisions import find_precision
from onnxpress.targets import GPU, WEB

LENGTHS = (1, 2, 6, 8, 11, 16)


def attentions(model):
    return [node for node in model.graph.node if node.op_type == "MultiHeadAttention"]


def broken_contracts(model, feed):
    watched = onnx.load_from_string(model.SerializeToString())
    names = {name for node in attentions(model) for name in node.input if name}
    known = {item.name for item in (*model.graph.output, *model.graph.input)}
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names - known)
    shapes, broken = {name: np.shape(array) for name, array in (feed | run(watched, feed)).items()}, []
    for node in attentions(model):
        query, key, _, _, _, bias, past = (shapes.get(name) for name in [*node.input, *[""] * 4][:7])
        heads = onnx.helper.get_node_attr_value(node, "num_heads")
        keys = key[1] + (past[2] if past else 0)
        if bias and bias != (query[0], heads, query[1], keys):
            broken.append(f"DirectML: a bias of {bias}")
        if bias and query[1] % 8 == 0 and keys % 8:
            broken.append(f"CUDA: {query[1]} queries and {keys} keys")
        if past and query[1] != key[1]:
            broken.append(f"CUDA: a cache that grows by {key[1]} for {query[1]} queries")
    return broken


def tokens(length, batch=3):
    mask = np.ones((batch, length), np.int64)
    mask[0, length // 2 + 1 :] = 0
    return {"input_ids": np.random.default_rng(0).integers(3, 20, mask.shape), "attention_mask": mask}


def lowered(model, target=GPU):
    return rewritten(model, keep_padding=True).lowered(target)


def gives_the_same(model, written, feed):
    expected, actual = run(model, feed), run(written, feed, optimized=True)
    return all(np.allclose(actual[name], expected[name], atol=2e-3) for name in expected)


@pytest.mark.parametrize(
    "model",
    [
        encoder("float[B,S,8] y", "y = Tanh(h)"),
        encoder("float[B,8] y", "y = Gather<axis=1>(h, $0)"),
        encoder("float[B,S,8] y", "y = Tanh(h)", bias="d = Cast<to=1>(distance)  bias = Mul(d, @slopes(1,2,1,1))\n"),
        decoder(grouped(2), CAUSAL),
        decoder(grouped(2), PADDING_BIAS),
    ],
    ids=["a mask", "the first token only", "a bias for each head", "grouped and causal", "grouped"],
)
def test_self_attention_stays_fused_and_meets_them(model):
    written = lowered(model)
    assert attentions(written)
    for feed in map(tokens, LENGTHS):
        assert not broken_contracts(written, feed) and gives_the_same(model, written, feed)


def test_layers_share_one_bias_and_a_browser_keeps_the_small_one():
    model = encoder("float[B,S,8] y", "y = Tanh(h)")
    first, second = attentions(lowered(model))
    assert first.input[5] == second.input[5]
    for_browser = lowered(model, WEB.for_precision(find_precision("fp16")))
    assert broken_contracts(for_browser, tokens(6)) == ["DirectML: a bias of (3, 1, 6, 6)"] * 2


@pytest.mark.parametrize(("queries", "keys", "fused"), [("Q", "S", 0), (8, "S", 0), (5, "S", 1), ("Q", 16, 1)])
def test_attention_to_another_sequence_is_fused_only_where_no_length_can_break_it(queries, keys, fused):
    body = f"""x = Gather(@table(20,8), input_ids)  real = Cast<to=9>(attention_mask)  keys = Unsqueeze(real, $[1,2])
        bias = Where(keys, $0.0, ${HIDE})  {attend("asking", "y", source="x")}"""
    model = graph(f"{TEXT.replace('S', str(keys))}, float[B,{queries},8] asking", f"float[B,{queries},8] y", body)
    written = lowered(model)
    assert len(attentions(written)) == fused
    for count, length in itertools.product((1, 8) if queries == "Q" else [queries], (6, 8) if keys == "S" else [keys]):
        feed = tokens(length) | {"asking": np.random.default_rng(1).standard_normal((3, count, 8), np.float32)}
        assert not broken_contracts(written, feed) and gives_the_same(model, written, feed)


def with_cache(model, new, past):
    feed = {"input_ids": tokens(new)["input_ids"], "attention_mask": np.ones((3, past + new), np.int64)}
    feed |= {"encoder_attention_mask": np.ones((3, 11), np.int64), "use_cache_branch": np.array([past > 0])}
    feed["num_logits_to_keep"] = np.array(1)
    for item in (item for item in model.graph.input if item.name not in feed):
        free = 11 if "encoder" in item.name else past
        shape = [3, *(dim.dim_value or free for dim in item.type.tensor_type.shape.dim[1:])]
        feed[item.name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(item.type.tensor_type.elem_type))
    return feed


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_generators_meet_them_for_any_prompt_and_cache(tmp_path, family):
    folder = save_t5(tmp_path / "in") if family == "t5" else save_decoder(tmp_path / "in", family, num_hidden_layers=1)
    quick = {"samples": 8, "min_agreement": 0.0, "search_seconds": 0}
    result = onnxpress.build(folder, tmp_path / "out", target="gpu", **quick)
    assert result.passed and result.files[0].fidelity.db > 35
    for path in (result.bundle / "onnx").glob("*.onnx"):
        model = onnx.load(path)
        for new, past in itertools.product(LENGTHS, (0, 3)):
            feed = tokens(new) if path.name.startswith("encoder") else with_cache(model, new, past)
            assert not broken_contracts(model, feed)
