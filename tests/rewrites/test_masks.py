"""Masks may hold any numbers, under any condition. The original graph, in ONNX Runtime, gives the expected answers."""

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rewrite_kit import EMBED, HIDE, LENGTHS, VOCABULARY, attend, graph, rewritten, run

import onnxpress
from onnxpress.rewrites import attention, padding
from onnxpress.targets import CPU, GPU, PORTABLE

VIEWS = """
    numbers = Cast<to=1>(attention_mask)  k = Unsqueeze(numbers, $[1,2])  q = Unsqueeze(numbers, $[1,3])
    far = Abs(distance)  steps = Cast<to=1>(far)  seconds = Mul(steps, $0.02)  weights = Unsqueeze(numbers, $[2])
"""
# Each makes `#`, which is true where a query may see a key.
ON_KEYS = [
    "# = Cast<to=9>(k)",
    "# = Greater(k, $0.0)",
    "# = Greater(k, $0.5)",
    "# = GreaterOrEqual(k, $0.0)",
    "# = Equal(k, $1.0)",
    "# = Less(k, $1.0)",
    "#a = Equal(k, $-1.0)  # = Not(#a)",
    "#a = Sub($1.0, k)  #b = Cast<to=9>(#a)  # = Not(#b)",
]
OTHERS = [
    "# = Equal(q, k)",
    "# = GreaterOrEqual(q, k)",
    "# = Greater(q, $0.0)",
    "#a = Mul(q, k)  # = Cast<to=9>(#a)",
    "# = GreaterOrEqual(distance, $0)",
    "# = Greater(distance, $0)",
    "# = Less(far, $3)",
    "# = Less(seconds, $0.07)",
    "# = Equal(positions, $5)",
    "#a = CumSum(k, $3)  # = Less(#a, $4.0)",
]
# Each hides, in the scores `<`, the keys at which `?` is false, and makes `>`.
WAYS = [
    *(f"> = Where(?, <, ${number})" for number in ("-10000.0", "-1.0e9", HIDE, "-inf")),
    *(f">b = Where(?, $0.0, ${number})  > = Add(<, >b)" for number in ("-10000.0", HIDE, "-inf")),
]
ARITHMETIC = ">a = Sub($1.0, k)  >b = Mul(>a, $-10000.0)  > = Add(<, >b)"
HEADS = {
    "float[B,S,8] y": "y = Identity(h)",
    "float[B,8] y": "y = Gather<axis=1>(h, $0)",
    "float[B,1,8] y": "kept = Mul(h, weights)  y = ReduceSum(kept, $[1])",
}
VALUES = {"int64": [[0, 1], [-1, 1], [0, 1, 2, 3], [-1, 0, 1, 2]], "float": [[0, 1], [0, 0.3, 0.7, 1], [-1, 0, 0.5, 2]]}


def model(conditions, ways, output="float[B,S,8] y", dtype="int64", join=None, guard=False):
    """Two layers. Each condition is applied in its own way, unless they are joined into one."""
    body = EMBED + LENGTHS + VIEWS + "\n".join(text.replace("#", f"c{n}") for n, text in enumerate(conditions))
    names = [f"c{n}" for n in range(len(conditions))]
    if join and len(names) == 2:
        body, names = body + f"  both = {join}(c0, c1)\n", ["both"]
    scores = "#s0 = Identity(#scaled)\n"
    for n, (name, way) in enumerate(zip(names, ways, strict=False)):
        scores += way.replace("?", name).replace("<", f"#s{n}").replace(">", f"#s{n + 1}") + "\n"
    scores += f"#biased = Identity(#s{len(names)})"
    body += attend("x", "a1", scores, guard=guard) + "h1 = Add(x, a1)  h2 = Tanh(h1)\n"
    body += attend("h2", "a2", scores, guard=guard) + "h = Add(h2, a2)\n" + HEADS[output]
    return graph(f"int64[B,S] input_ids, {dtype}[B,S] attention_mask", output, body)


def feed(mask, dtype="int64"):
    ids = np.random.default_rng(0).integers(0, VOCABULARY, np.shape(mask))
    return {"input_ids": ids, "attention_mask": np.array(mask, "float32" if dtype == "float" else dtype)}


def assert_alike(expected, actual, where=True):
    counted = np.isfinite(expected) & where
    np.testing.assert_allclose(actual[counted], expected[counted], rtol=0.02, atol=0.02)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(
    conditions=st.lists(st.sampled_from(ON_KEYS + OTHERS), max_size=1).flatmap(
        lambda other: st.sampled_from(ON_KEYS).flatmap(lambda first: st.permutations([first, *other]))
    ),
    ways=st.lists(st.sampled_from([*WAYS, ARITHMETIC]), min_size=2, max_size=2),
    output=st.sampled_from(list(HEADS)),
    dtype=st.sampled_from(list(VALUES)),
    join=st.sampled_from([None, "And", "And", "Or"]),
    guard=st.booleans(),
    target=st.sampled_from([CPU, GPU, PORTABLE]),
)
@example([ON_KEYS[1], OTHERS[0]], WAYS[1:3], "float[B,S,8] y", "int64", "And", False, CPU)
def test_no_condition_and_no_value_changes_any_output(conditions, ways, output, dtype, join, guard, target):
    proto, random = model(conditions, ways, output, dtype, join, guard), np.random.default_rng(0)
    lowered = rewritten(proto, exact=True, binary=()).lowered(target)
    for values in VALUES[dtype]:
        given = feed([*random.choice(values, (6, 9)), *([value] * 9 for value in values)], dtype)
        assert_alike(run(proto, given)["y"], run(lowered, given, optimized=True)["y"])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.sampled_from(ON_KEYS), st.sampled_from(OTHERS), st.sampled_from(WAYS), st.sampled_from(list(VALUES)))
def test_dropping_padding_changes_no_token_that_the_condition_calls_real(on_keys, other, way, dtype):
    proto, random = model([on_keys, other], [way], dtype=dtype, join="And"), np.random.default_rng(0)
    lowered = rewritten(proto, binary=()).lowered(CPU)
    proto.graph.output.append(onnx.ValueInfoProto(name="c0"))
    for values in VALUES[dtype]:
        given = feed(random.choice(values, (6, 9)), dtype)
        expected = run(proto, given)
        real = expected["c0"][:, 0, 0, :, None]
        if other in (OTHERS[2], OTHERS[3]):  # these call some tokens padding too
            real = real & (given["attention_mask"][..., None] > 0)
        assert_alike(expected["y"], run(lowered, given, optimized=True)["y"], real)


@pytest.mark.parametrize("condition", ON_KEYS)
def test_any_condition_on_the_keys_alone_is_padding(condition):
    assert rewritten(model([condition], WAYS[1:]), binary=()).count(padding) == 8


@pytest.mark.parametrize("head", list(HEADS)[1:])
def test_padding_goes_by_default_where_no_output_can_tell(head):
    assert rewritten(model(ON_KEYS[:1], WAYS[1:], head), exact=True, binary=()).count(padding) >= 6


def test_a_window_that_shows_only_in_long_inputs_is_kept():
    proto = model([ON_KEYS[0], "# = Less(seconds, $15.0)"], WAYS[1:], join="And")
    given = feed(np.ones((1, 900)))
    assert_alike(run(proto, given)["y"], run(rewritten(proto).lowered(CPU), given)["y"])


def test_attention_stays_if_a_bias_cannot_give_a_blind_query_its_result():
    result = rewritten(model([OTHERS[4], ON_KEYS[0]], [WAYS[0], WAYS[4]]), exact=True)
    assert not result.count(attention)
    assert "sees no key" in result.outcomes[attention.REWRITE].reason


@pytest.mark.parametrize("conditions", [ON_KEYS[:1], [ON_KEYS[0], OTHERS[4]]], ids=["encoder", "causal"])
def test_optimize_keeps_padded_outputs_unless_told_and_says_when_that_would_help(tmp_path, conditions):
    proto, given = model(conditions, WAYS[2:], join="And"), feed([[1, 1, 1, 1], [1, 1, 0, 0]])
    source, output, real = tmp_path / "in.onnx", tmp_path / "out.onnx", given["attention_mask"][..., None] > 0
    onnx.save(proto, source)
    kept = onnxpress.optimize(source, output)
    assert kept.passed and not any(report.backed_off for report in kept.rewrites)
    assert any("--drop-padding" in report.reason for report in kept.rewrites)
    assert "attention_mask with numbered segments" in [check.name for check in kept.checks]
    assert_alike(run(proto, given)["y"], run(onnx.load(output), given)["y"])

    assert onnxpress.optimize(source, output, drop_padding=True).passed
    assert_alike(run(proto, given)["y"] * real, run(onnx.load(output), given)["y"])
    assert onnxpress.verify(source, output).passed
    with pytest.raises(onnxpress.OnnxpressError, match="opposites"):
        onnxpress.optimize(source, output, keep_padding=True, drop_padding=True)


@pytest.mark.parametrize("drop_padding", [False, True])
def test_a_build_without_a_task_does_the_same(tmp_path, drop_padding):
    proto, given = model(ON_KEYS[:1], WAYS[2:]), feed([[1, 1, 1, 1], [1, 1, 0, 0]])
    onnx.save(proto, tmp_path / "in.onnx")
    assert onnxpress.build(tmp_path / "in.onnx", tmp_path / "out", precision="fp32", drop_padding=drop_padding).passed
    expected = run(proto, given)["y"] * (given["attention_mask"][..., None] if drop_padding else 1)
    assert_alike(expected, np.array(onnxpress.run(tmp_path / "out", given)[0].outputs["y"]))
    assert onnxpress.verify(tmp_path / "out").passed
