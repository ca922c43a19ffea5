"""What every rewrite promises."""

import pytest
from rewrite_kit import RAGGED, Rewritten, angles, attend, decoder, encoder, floats, gelu, graph, grouped, loaded, norm

from onnxpress.compression.rewriting import evaluate
from onnxpress.graph.edit import is_used, operands
from onnxpress.rewrites import REWRITES, cache, causality, grouped_heads, rotary, shared_prefixes
from onnxpress.rewrites.rewrite import Context

CONTEXT = Context(evaluate, exact_at_padding=False, binary_inputs=frozenset(["attention_mask"]))
# The tests of generation hold the one rewrite that changes a graph's ports.
KEEPING_PORTS = [rewrite for rewrite in REWRITES if rewrite is not cache.REWRITE]
each_rewrite = pytest.mark.parametrize("rewrite", KEEPING_PORTS, ids=[rewrite.name for rewrite in KEEPING_PORTS])


def classifier():
    head = norm("h", "n") + gelu("n", "g") + "p = MatMul(g, @w(8,3))  s = Mul(p, @scale(3))  z = Gather<axis=1>(s, $0)"
    head += "  u = Unsqueeze(z, $[2])  c = Conv(u, @kernel(3,3,1))  m = Mul(c, @gain(3,1))  y = Squeeze(m, $[2])"
    return encoder("float[B,3] y", head)


def example(rewrite):
    if rewrite not in (module.REWRITE for module in (grouped_heads, rotary, causality, shared_prefixes)):
        return classifier()
    layers = grouped(2).replace("y =", "h =") + attend("h", "top", rotary=True)
    return decoder(layers, before=angles(), outputs="float[B,S,8] y", head="y = Mul(top, weights)")


def ports(model):
    return [(value.name, value.type, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]


def test_names_differ():
    assert len({rewrite.name for rewrite in REWRITES}) == len(REWRITES)


@each_rewrite
def test_in_its_turn_it_matches_and_leaves_a_tidy_graph_with_the_same_ports(rewrite):
    model = loaded(example(rewrite))
    before = ports(model)
    outcomes = [step.apply(model, CONTEXT) for step in REWRITES[: REWRITES.index(rewrite) + 1]]
    assert 0 < outcomes[-1].count <= (outcomes[-1].candidates or outcomes[-1].count)
    assert ports(model) == before
    known = {*model.graph.inputs, *model.graph.initializers.values()}
    for node in model.graph:
        assert known.issuperset(operands(node))
        assert any(map(is_used, node.outputs))
        known.update(node.outputs)
    is_per_token = len(model.graph.outputs[0].shape) == 3
    assert Rewritten(example(rewrite), model, {}).agrees(RAGGED, tokens=["y"] * is_per_token, zeros=False)


@each_rewrite
def test_the_others_do_without_it(rewrite):
    model = loaded(example(rewrite))
    outcomes = {step: step.apply(model, CONTEXT) for step in REWRITES if step is not rewrite}
    is_per_token = len(model.graph.outputs[0].shape) == 3
    assert Rewritten(example(rewrite), model, outcomes).agrees(RAGGED, tokens=["y"] * is_per_token, zeros=False)


@each_rewrite
def test_it_leaves_the_model_that_it_was_cloned_from_alone(rewrite):
    model = loaded(example(rewrite))
    for step in REWRITES[: REWRITES.index(rewrite)]:
        step.apply(model, CONTEXT)
    rewrite.apply(model.clone(), CONTEXT)
    is_per_token = len(model.graph.outputs[0].shape) == 3
    assert Rewritten(example(rewrite), model, {}).agrees(RAGGED, tokens=["y"] * is_per_token, zeros=False)


@each_rewrite
@pytest.mark.parametrize("shape", ["[B,8]", "[]", "[?,?]"], ids=["named", "no rank", "unnamed"])
def test_it_finds_nothing_where_there_is_nothing(rewrite, shape):
    proto = graph(f"float{shape} x", "float[B,8] y", "s = Softmax(x)  p = MatMul(s, @w(8,8))  y = Tanh(p)")
    model = loaded(proto)
    assert not rewrite.apply(model, CONTEXT).count
    assert shape == "[]" or Rewritten(proto, model, {}).agrees({"x": floats(2, 8)})
