"""What every rewrite promises."""

import pytest
from rewrite_kit import RAGGED, Rewritten, encoder, floats, gelu, graph, loaded, norm

from onnxpress.graph.edit import is_used, operands
from onnxpress.measure.session import evaluate
from onnxpress.rewrites import REWRITES
from onnxpress.rewrites.rewrite import Context

CONTEXT = Context(evaluate)
each_rewrite = pytest.mark.parametrize("rewrite", REWRITES, ids=[rewrite.name for rewrite in REWRITES])


def classifier():
    head = norm("h", "n") + gelu("n", "g") + "p = MatMul(g, @w(8,3))  s = Mul(p, @scale(3))  z = Gather<axis=1>(s, $0)"
    head += "  u = Unsqueeze(z, $[2])  c = Conv(u, @kernel(3,3,1))  m = Mul(c, @gain(3,1))  y = Squeeze(m, $[2])"
    return encoder("float[B,3] y", head)


def ports(model):
    return [(value.name, value.type, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]


def test_names_differ():
    assert len({rewrite.name for rewrite in REWRITES}) == len(REWRITES)


@each_rewrite
def test_in_its_turn_it_matches_and_leaves_a_tidy_graph_with_the_same_ports(rewrite):
    model = loaded(classifier())
    before = ports(model)
    outcomes = [step.apply(model, CONTEXT) for step in REWRITES[: REWRITES.index(rewrite) + 1]]
    assert 0 < outcomes[-1].count <= (outcomes[-1].candidates or outcomes[-1].count)
    assert ports(model) == before
    known = {*model.graph.inputs, *model.graph.initializers.values()}
    for node in model.graph:
        assert known.issuperset(operands(node))
        assert any(map(is_used, node.outputs))
        known.update(node.outputs)
    assert Rewritten(classifier(), model, {}).agrees(RAGGED)


@each_rewrite
def test_the_others_do_without_it(rewrite):
    model = loaded(classifier())
    outcomes = {step: step.apply(model, CONTEXT) for step in REWRITES if step is not rewrite}
    assert Rewritten(classifier(), model, outcomes).agrees(RAGGED)


@each_rewrite
def test_it_leaves_the_model_that_it_was_cloned_from_alone(rewrite):
    model = loaded(classifier())
    for step in REWRITES[: REWRITES.index(rewrite)]:
        step.apply(model, CONTEXT)
    rewrite.apply(model.clone(), CONTEXT)
    assert Rewritten(classifier(), model, {}).agrees(RAGGED)


@each_rewrite
@pytest.mark.parametrize("shape", ["[B,8]", "[]", "[?,?]"], ids=["named", "no rank", "unnamed"])
def test_it_finds_nothing_where_there_is_nothing(rewrite, shape):
    proto = graph(f"float{shape} x", "float[B,8] y", "s = Softmax(x)  p = MatMul(s, @w(8,8))  y = Tanh(p)")
    model = loaded(proto)
    assert not rewrite.apply(model, CONTEXT).count
    assert shape == "[]" or Rewritten(proto, model, {}).agrees({"x": floats(2, 8)})
