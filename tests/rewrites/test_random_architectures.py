"""Every rewrite, and the shapes that they rest on, held to ONNX Runtime on random tiny transformers."""

import dataclasses
import math

import numpy as np
import onnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rewrite_kit import EMBED, HIDE, KEYS, LENGTHS, attend, gelu, graph, loaded, norm, rewritten, run, text_feed

from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites import attention, padding

CAUSAL = "earlier = GreaterOrEqual(distance, $0)\n"
ADD = "#biased = Add(#scaled, bias)"
# How the bias is made, and how each layer applies it.
MASKS = {
    "additive": ("m = Unsqueeze(flags, $[1,2])  gaps = Sub($1.0, m)  bias = Mul(gaps, $-10000.0)", ADD),
    "where": ("", f"#biased = Where(keys, #scaled, ${HIDE})"),
    "from ids": ("gaps = Equal(input_ids, $0)  m = Unsqueeze(gaps, $[1,2])", "#biased = Where(m, $-1.0e9, #scaled)"),
    "guarded": ("bias = Where(keys, $0.0, $-inf)", ADD),
    "causal": (CAUSAL + f"seen = And(earlier, keys)  bias = Where(seen, $0.0, ${HIDE})", ADD),
    "causal guarded": (CAUSAL + "seen = And(earlier, keys)  bias = Where(seen, $0.0, $-inf)", ADD),
    "causal apart": (CAUSAL, f"#half = Where(earlier, #scaled, ${HIDE})  #biased = Where(keys, #half, ${HIDE})"),
    "relative": (
        "far = Abs(distance)  looked = Gather(@relative(16,2), far)  by_head = Transpose<perm=[2,0,1]>(looked)"
        f"  bias = Where(keys, $0.0, ${HIDE})",
        "#half = Add(#scaled, by_head)  #biased = Add(#half, bias)",
    ),
}
PICK = "{0}1 = Unsqueeze({0}, $[2])  {0}2 = Expand({0}1, $[1,1,8])  {1} = GatherElements<axis=1>(h, {0}2)\n"
# Each head's output shape, and its nodes.
HEADS = {
    "cls": ("B,3", "cls0 = Gather<axis=1>(h, $0)  cls = Gemm<transB=1>(cls0, @wc(3,8), @bc(3))"),
    "last": ("B,1,8", "last = Slice(h, $[-1], $[9223372036854775807], $[1])"),
    "picked": ("B,2,8", PICK.format("first", "picked")),
    "pair": ("B,2,8", PICK.format("second", "others") + "pair = Tanh(others)"),
    "final": (
        "B,8",
        "ranks = Mul(positions, attention_mask)  end = ArgMax<axis=1>(ranks)  rows = Range($0, batch, $1)"
        "  rows1 = Unsqueeze(rows, $[1])  places = Concat<axis=1>(rows1, end)  final = GatherND(h, places)",
    ),
    "mean": (
        "B,8",
        "kept = Mul(h, weights)  sum = ReduceSum<keepdims=0>(kept, $[1])  n = ReduceSum<keepdims=0>(weights, $[1])"
        "  n1 = Max(n, $1.0)  mean = Div(sum, n1)",
    ),
    "peak": ("B,8", "r3 = Unsqueeze(real, $[2])  low = Where(r3, h, $-9.0)  peak = ReduceMax<keepdims=0>(low, $[1])"),
    "columns": ("B,S,2", "wide = MatMul(h, @wl(8,12))  columns = Gather<axis=2>(wide, $[7,1])"),
    "tokens": ("B,S,8", "tokens = Identity(h)"),
}
TOKEN_LEVEL = ("columns", "tokens")


@dataclasses.dataclass
class Architecture:
    layers: int
    norm: str
    pre_norm: bool
    gated: bool
    positions: str
    mask: str
    heads: list
    fixed: str

    def proto(self, batch, length):
        body = EMBED + LENGTHS + KEYS + MASKS[self.mask][0] + "\n"
        if self.positions == "table":
            body += "placed = Gather(@places_table(16,8), positions)  h0 = Add(x, placed)\n"
        else:
            body += "h0 = Identity(x)  turns = Cast<to=1>(column)  angles = Mul(turns, @speeds(4))"
            body += "  cos = Cos(angles)  sin = Sin(angles)\n"
        for index in range(self.layers):
            body += self._block(f"h{index}", f"g{index}", self._attention)
            body += self._block(f"g{index}", f"h{index + 1}", self._feed_forward)
        body += f"h = Identity(h{self.layers})\n" + "\n".join(HEADS[name][1] for name in self.heads)
        inputs = "int64[B,S] input_ids, int64[B,S] attention_mask, int64[B,2] first, int64[B,2] second"
        outputs = ", ".join(f"float[{HEADS[name][0]}] {name}" for name in self.heads)
        for name in self.fixed:
            inputs, outputs = (text.replace(name, str({"B": batch, "S": length}[name])) for text in (inputs, outputs))
        return graph(inputs, outputs, body)

    def _block(self, x, y, inner):
        if self.pre_norm:
            return norm(x, f"{y}n", self.norm) + inner(f"{y}n", f"{y}i") + f"{y} = Add({x}, {y}i)\n"
        return inner(x, f"{y}i") + f"{y}s = Add({x}, {y}i)\n" + norm(f"{y}s", y, self.norm)

    def _attention(self, x, y):
        return attend(x, y, MASKS[self.mask][1], rotary=self.positions == "rotary", guard="guarded" in self.mask)

    def _feed_forward(self, x, y):
        text = f"#up = MatMul({x}, @#w1(8,12))  #biased = Add(#up, @#b1(12))" + gelu(f"{y}_biased", f"{y}_on")
        text += f"#gate = MatMul({x}, @#w2(8,12))  #in = Mul(#on, #gate)" if self.gated else "#in = Identity(#on)"
        return (text + f"  #down = MatMul(#in, @#w3(12,8))  {y} = Mul(#down, @#scale(8))\n").replace("#", f"{y}_")


ARCHITECTURES = st.builds(
    Architecture,
    layers=st.sampled_from([2, 1]),
    norm=st.sampled_from(["layer", "fused", "rms"]),
    pre_norm=st.booleans(),
    gated=st.booleans(),
    positions=st.sampled_from(["table", "rotary"]),
    mask=st.sampled_from(list(MASKS)),
    heads=st.lists(st.sampled_from(list(HEADS)), min_size=1, max_size=2, unique=True),
    fixed=st.sampled_from(["", "", "", "B", "S", "BS"]),
)
SIZES = st.tuples(st.sampled_from([3, 1, 2, 4]), st.sampled_from([5, 1, 2, 4, 8]))  # some equal a width
SEEDS = st.integers(0, 1000)


def random_feed(architecture, batch, length, seed):
    random, rows = np.random.default_rng(seed), []
    for _ in range(batch):
        row = np.arange(length) < random.integers(1, length + 1)
        row = [row, row[::-1], random.permutation(row), row | True, row & False][random.integers(5)]
        # Under a causal mask a position before the first real token sees no key, and has no meaningful answer.
        if "causal" in architecture.mask and {"cls", "picked", "pair"} & {*architecture.heads}:
            row[0] = row.any()
        rows.append(row.astype(int))
    return text_feed(*rows) | {name: random.integers(0, length, (batch, 2)) for name in ("first", "second")}


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(ARCHITECTURES, SIZES, SEEDS, st.sampled_from([False, False, False, True]))
@example(Architecture(2, "layer", True, False, "rotary", "relative", ["peak", "picked"], "BS"), (1, 1), 0, False)
def test_rewriting_changes_no_answer(architecture, size, seed, keep_padding):
    result = rewritten(architecture.proto(*size), keep_padding=keep_padding)
    smallest = [length if name in architecture.fixed else 1 for name, length in zip("BS", size, strict=True)]
    feeds = [random_feed(architecture, *shape, seed + index) for index, shape in enumerate([size, size, smallest])]
    assert result.count(attention) == architecture.layers
    assert not (keep_padding and result.count(padding))
    # Nothing says that a mask made from the ids is the one that pools.
    if not keep_padding and architecture.layers > 1 and not architecture.fixed and architecture.mask != "from ids":
        assert result.count(padding)
    whole = result.count(padding) and result.count(padding) == result.outcomes[padding.REWRITE].candidates
    assert result.agrees(*feeds, tokens=TOKEN_LEVEL, zeros=whole)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(ARCHITECTURES, SIZES, SEEDS)
def test_inferred_shapes_are_those_that_the_runtime_produces(architecture, size, seed):
    proto = architecture.proto(*size)
    model = loaded(proto)
    shapes = Shapes(model)
    values = [value for node in model.graph for value in node.outputs]
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values if not value.is_graph_output())
    arrays, lengths = run(proto, random_feed(architecture, *size, seed)), {}

    def holds(dim, actual):
        if isinstance(dim, int):
            return dim == actual
        if len(dim.names) == 1 and dim.factor == 1:
            return lengths.setdefault(dim.names[0], actual) == actual
        return dim.factor * math.prod(lengths[name] for name in dim.names) == actual

    for value in values:
        array = arrays[value.name]
        assert all(holds(*pair) for pair in zip(shapes.of(value), array.shape, strict=True)), value.name
        if (content := shapes.content(value)) is not None:
            assert all(holds(*pair) for pair in zip(content, array.reshape(-1), strict=True)), value.name
