"""Tiny graphs for the rewrites' tests, and the means to hold a rewritten one to the original."""

import dataclasses
import functools
import re

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort

from onnxpress.compression.finishing import finished
from onnxpress.compression.rewriting import evaluate
from onnxpress.graph.edit import kind
from onnxpress.graph.layout import to_bytes
from onnxpress.graph.normalize import normalize
from onnxpress.graph.ports import name_lengths
from onnxpress.precisions import FP32
from onnxpress.quantization.settings import Settings
from onnxpress.rewrites import REWRITES
from onnxpress.rewrites.rewrite import Context
from onnxpress.targets import TARGETS

WIDTH, VOCABULARY = 8, 20
TEXT = "int64[B,S] input_ids, int64[B,S] attention_mask"
HIDE = "-3.4028234e38"


def graph(inputs, outputs, body, opset=18):
    """ONNX's text form, with constants in place: `$[1,2]`, `$0` and `$0.5` are numbers, `@w(8,4)` is a weight."""
    random, constants = np.random.default_rng(0), {}

    def weight(found):
        shape = [int(size) for size in found[2].split(",")]
        constants.setdefault(found[1], (random.standard_normal(shape) * 0.5).astype(np.float32))
        return found[1]

    def number(found):
        items = [float(item) if re.search("[.n]", item) else int(item) for item in found[1].strip("[]").split(",")]
        array = np.array(items, np.float32 if isinstance(items[0], float) else np.int64)
        name = f"number{len(constants)}"
        constants[name] = array if "[" in found[1] else array[0]
        return name

    body = re.sub(r"\$(\[[^]]*]|[-\w.]+)", number, re.sub(r"@(\w+)\(([\d,]+)\)", weight, body))
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{header} test ({inputs}) => ({outputs}) {{ {body} }}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items())
    return proto


@functools.lru_cache(4)  # opening a tiny graph takes longer than running it
def _session(content, optimized):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(content, options)


def run(proto, feed, optimized=False):
    session = _session(proto.SerializeToString(), optimized)
    results = session.run(None, {item.name: feed[item.name] for item in session.get_inputs()})
    return dict(zip((item.name for item in session.get_outputs()), results, strict=True))


def loaded(proto):
    model = ir.serde.deserialize_model(onnx.load_from_string(proto.SerializeToString()))
    normalize(model)
    name_lengths(model)
    return model


@dataclasses.dataclass
class Rewritten:
    original: onnx.ModelProto
    model: ir.Model
    outcomes: dict

    def count(self, module):
        return self.outcomes[module.REWRITE].count

    def nodes(self, operator):
        return [node for node in self.model.graph if kind(node) == operator]

    @property
    def operators(self):
        return [kind(node) for node in self.model.graph]

    def lowered(self, target):
        proto = onnx.load_from_string(to_bytes(finished(self.model, Settings(FP32, target))[0]))
        if not target.runtime_operators:
            onnx.checker.check_model(proto, full_check=True)
        return proto

    def agrees(self, *feeds, tokens=(), zeros=True):
        """On every target. Outputs named in `tokens` count at real tokens only, and others in rows that have one."""
        for target in TARGETS:
            lowered = self.lowered(target)
            for feed in feeds:
                expected, actual = run(self.original, feed), run(lowered, feed, optimized=True)
                assert list(actual) == list(expected)
                for name, array in actual.items():
                    assert (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype)
                    assert np.isfinite(array[np.isfinite(expected[name])]).all()
                    counted, real = ..., feed.get("attention_mask", np.ones((1, 1))) != 0
                    if name in tokens:
                        counted = real
                        assert not (zeros and array[~real].any())
                    elif not real.any(1).all():
                        counted = real.any(1)
                    np.testing.assert_allclose(array[counted], expected[name][counted], rtol=2e-3, atol=2e-3)
        return True


def rewritten(proto, *modules, keep_padding=False, exact=False, binary=("attention_mask",)):
    """After the rewrites of `modules`, or all, by default as for a known task. Nothing is backed off."""
    why = "asked to keep padding" * keep_padding
    model, context = loaded(proto), Context(evaluate, why, False, exact or keep_padding, frozenset(binary))
    chosen = [module.REWRITE for module in modules] or REWRITES
    return Rewritten(proto, model, {rewrite: rewrite.apply(model, context) for rewrite in chosen})


def floats(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def text_feed(*rows):
    """Each row is a mask, such as "1100"."""
    mask = np.array([[int(flag) for flag in row] for row in rows], np.int64)
    return {"input_ids": np.random.default_rng(2).integers(1, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


RAGGED = text_feed("111111", "111000", "000011", "101101")

EMBED = f"x = Gather(@table({VOCABULARY},{WIDTH}), input_ids)\n"
LENGTHS = """
    shape = Shape(input_ids)  batch = Gather(shape, $0)  length = Gather(shape, $1)
    positions = Range($0, length, $1)  column = Unsqueeze(positions, $[1])  distance = Sub(column, positions)
"""
KEYS = """
    real = Cast<to=9>(attention_mask)  keys = Unsqueeze(real, $[1,2])
    flags = Cast<to=1>(attention_mask)  weights = Unsqueeze(flags, $[2])
"""
PADDING_BIAS = f"bias = Where(keys, $0.0, ${HIDE})\n"


def attend(x, y, scores="#biased = Add(#scaled, bias)", *, source=None, rotary=False, guard=False, axis=-1):
    """Attention with two heads from `x` to `y`. `scores` makes `#biased` of `#scaled`."""
    text = ""
    for name in "qkv":
        text += f"""
            #{name}0 = MatMul({x if name == "q" else source or x}, @#w{name}(8,8))
            #{name}1 = Add(#{name}0, @#b{name}(8))
            #{name}2 = Reshape(#{name}1, $[0,0,2,4])  #{name}3 = Transpose<perm=[0,2,1,3]>(#{name}2)
        """
        if rotary and name != "v":
            text += f"""
                #{name}a = Slice(#{name}3, $[0], $[2], $[3])  #{name}b = Slice(#{name}3, $[2], $[4], $[3])
                #{name}n = Neg(#{name}b)  #{name}r = Concat<axis=-1>(#{name}n, #{name}a)
                #{name}c = Mul(#{name}3, cos)  #{name}s = Mul(#{name}r, sin)  #{name} = Add(#{name}c, #{name}s)
            """
        else:
            text += f"#{name} = Identity(#{name}3)"
    text += f"""
        #kt = Transpose<perm=[0,1,3,2]>(#k)  #scores = MatMul(#q, #kt)  #scaled = Mul(#scores, $0.5)
        {scores}
        #soft = Softmax<axis={axis}>(#biased)
        {"#nan = IsNaN(#soft)  #p = Where(#nan, $0.0, #soft)" if guard else "#p = Identity(#soft)"}
        #mixed = MatMul(#p, #v)  #back = Transpose<perm=[0,2,1,3]>(#mixed)  #joined = Reshape(#back, $[0,0,8])
        {y} = MatMul(#joined, @#wo(8,8))
    """
    return text.replace("#", f"{y}_")


def norm(x, y, style="layer", axis=-1):
    if style == "fused":
        return f"{y} = LayerNormalization({x}, @{y}_gain(8), @{y}_shift(8))\n"
    centre = f"#mean = ReduceMean({x}, $[{axis}])  #c = Sub({x}, #mean)" if style == "layer" else f"#c = Identity({x})"
    return f"""
        {centre}  #square = Pow(#c, $2.0)  #variance = ReduceMean(#square, $[{axis}])  #safe = Add(#variance, $0.001)
        #root = Sqrt(#safe)  #unit = Div(#c, #root)  #gained = Mul(#unit, @#gain(8))  {y} = Add(#gained, @#shift(8))
    """.replace("#", f"{y}_")


def gelu(x, y, root="1.4142135", half="0.5"):
    return f"""
        #a = Div({x}, ${root})  #b = Erf(#a)  #c = Add(#b, $1.0)  #d = Mul({x}, #c)  {y} = Mul(#d, ${half})
    """.replace("#", f"{y}_")


def encoder(outputs, head, inputs=TEXT, bias=PADDING_BIAS, between="", **options):
    """Two layers, which end in `h`. `between` may make `h1b` of `h1a`."""
    body = EMBED + LENGTHS + KEYS + bias + attend("x", "a1", **options) + "h1a = Add(x, a1)\n"
    body += (between or "h1b = Tanh(h1a)") + attend("h1b", "a2", **options) + "h = Add(h1b, a2)\n"
    return graph(inputs, outputs, body + head)


OUTPUT = "float[B,S,8] y"
CAUSAL = f"earlier = GreaterOrEqual(distance, $0)  seen = And(earlier, keys)  bias = Where(seen, $0.0, ${HIDE})\n"


def angles(second="half"):
    return f"""
        numbers = Cast<to=1>(column)  half = Mul(numbers, @rates(2))  other = Mul(numbers, @others(2))
        both = Concat<axis=-1>(half, {second})  cosines = Cos(both)  sines = Sin(both)
        cos = Unsqueeze(cosines, $[0,1])  sin = Unsqueeze(sines, $[0,1])
    """


def decoder(attention, bias=CAUSAL, before="", outputs=OUTPUT, head=""):
    return graph(TEXT, outputs, EMBED + LENGTHS + KEYS + bias + before + attention + head)


def grouped(axis):
    """Four heads of size 8 share two. With `axis` 2 neighbours share one; with 1, every other head does."""
    target = [1, 1, 1, 1, 1]
    target[axis] = 2
    text = "q0 = MatMul(x, @wq(8,32))  q1 = Reshape(q0, $[0,0,4,8])  q = Transpose<perm=[0,2,1,3]>(q1)\n"
    for name in "kv":
        text += f"""
            #0 = MatMul(x, @w#(8,16))  #1 = Reshape(#0, $[0,0,2,8])  #2 = Transpose<perm=[0,2,1,3]>(#1)
            #3 = Unsqueeze(#2, $[{axis}])  #4 = Expand(#3, ${str(target).replace(" ", "")})
            # = Reshape(#4, $[0,4,-1,8])
        """.replace("#", name)
    return f"""{text}
        kt = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, kt)  biased = Add(scores, bias)  p = Softmax(biased)
        mixed = MatMul(p, v)  back = Transpose<perm=[0,2,1,3]>(mixed)  joined = Reshape(back, $[0,0,32])
        out = MatMul(joined, @wo(32,8))  y = Add(out, x)
    """
