"""The many ways in which exporters spell a model. Each must survive every precision."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_files import (
    LEAST_DB,
    PRECISIONS,
    TARGETS,
    db,
    noise,
    parse,
    product,
    quantized,
    reports,
    run,
    save,
    worst_db,
)

import onnxpress

W, V = noise(64, 64, scale=0.12), noise(64, 64, seed=1, scale=0.12)
X, SEQUENCES, GAIN = noise(3, 64), noise(2, 3, 64), 1 + noise(64, scale=0.1)
PLAIN = "net (float[N,64] x) => (float[N,64] y)"
CONTRIB = {"domains": ["com.microsoft"]}
CASES = {}


def case(name, model, **feed):
    CASES[name] = model, feed or {"x": X}


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def inner_graphs(model):
    return [item.g for node in model.graph.node for item in node.attribute if item.HasField("g")]


for label, dtype in (("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)):
    case(f"{label} behind Cast", parse(PLAIN + "{ c = Cast<to=1>(w) y = MatMul(x, c) }", w=W.astype(dtype)))
case("Transpose", parse(PLAIN + "{ t = Transpose(w) y = MatMul(x, t) }", w=W))
case(
    "a chain of views",
    parse(
        PLAIN + "{ a = Identity(w) b = Transpose(a) c = Cast<to=1>(b) d = Transpose<perm=[0,1]>(c) "
        "y = Gemm<transB=1>(x, d) }",
        w=W.astype(np.float16),
    ),
)
case("shared", parse(PLAIN + "{ h = MatMul(x, w) y = MatMul(h, w) }", w=W))
case("shared both ways", parse(PLAIN + "{ h = MatMul(x, w) y = Gemm<transB=1>(h, w) }", w=W))
case("weight on the left", parse(PLAIN + "{ t = Transpose(x) h = MatMul(w, t) y = Transpose(h) }", w=W))
case("two weights multiplied", parse(PLAIN + "{ p = MatMul(v, w) y = MatMul(x, p) }", w=W, v=V))
case(
    "Gemm with everything",
    parse(PLAIN + "{ t = Transpose(x) y = Gemm<transA=1, transB=1, alpha=3.0, beta=0.25>(t, w, b) }", w=W, b=GAIN),
)
case(
    "a stack of matrices",
    parse("net (float[2,N,64] x) => (float[2,N,64] y) { y = MatMul(x, w) }", w=np.stack([W, V])),
    x=SEQUENCES,
)
case(
    "outputs that are read again",
    parse(
        "net (float[N,64] x) => (float[N,64] h, float[N,64] s, float[N,64] y, float[N,64] x)"
        "{ h = MatMul(x, w) s = Add(h, b) y = MatMul(s, v) }",
        w=W,
        v=V,
        b=GAIN,
    ),
)
case(
    "a table read by columns",
    parse("net (int32[N] i) => (float[64,N] y) { y = Gather<axis=-1>(w, i) }", w=W),
    i=np.int32([5, -1]),
)
case(
    "LSTM",
    parse(
        'net (float[T,N,64] x) => (float[1,N,16] y) { "", y = LSTM<hidden_size=16>(x, w, r) }',
        w=W[None],
        r=V[None, :, :16],
    ),
    x=SEQUENCES,
)

model = parse(PLAIN + "{ y = MatMul(x, w) }")
model.graph.initializer.append(helper.make_tensor("w", 1, W.shape, W.ravel()))
case("typed field", model)

for opset, kind in ((17, "initializers"), (17, "constants"), (11, "initializers"), (11, "constants")):
    model = parse(
        """net (float[N,64] x, bool c) => (float[N,64] y, float[N,64] z) {
            n = Not(c)
            y = If(c) <then_branch = a () => (float[N,64] o) { h = MatMul(x, w) o = Neg(h) },
                       else_branch = b () => (float[N,64] o) { o = MatMul(x, h) }>
            z = If(n) <then_branch = a () => (float[N,64] o) { w = Relu(x) o = MatMul(w, h) },
                       else_branch = b () => (float[N,64] o) { o = MatMul(x, w) }> }""",
        opset,
    )
    for graph, name, array in zip(inner_graphs(model), "whhw", (W, V, W.T, V.T), strict=True):
        if kind == "constants":
            graph.node.insert(0, constant(name, array))
        else:
            graph.initializer.append(numpy_helper.from_array(array, name))
    for flag in (True, False):
        case(f"If {flag} with {kind} of the same names in opset {opset}", model, x=X, c=np.array(flag))

model = parse(
    """net (float[N,64] x) => (float[N,64] y, float[2,N,64] all) <int64 n = {2}, bool go = {1}> {
        s = MatMul(x, w)
        y, all = Loop(n, go, s) <body = b (int64 i, bool on, float[N,64] x)
                                        => (bool more, float[N,64] o, float[N,64] e) {
            more = Identity(on) h = MatMul(x, w) o = Add(h, x) e = Identity(h) }> }""",
    w=W,
)
inner_graphs(model)[0].initializer.append(numpy_helper.from_array(V, "w"))
case("Loop that shadows an input and a weight", model)

model = parse(
    """net (float[N,64] x, float[T,N,64] steps) => (float[N,64] y) {
        y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[N,64] s, float[N,64] e) => (float[N,64] o) {
            p = MatMul(s, w) q = MatMul(e, v) o = Add(p, q) }> }""",
    v=V,
)
inner_graphs(model)[0].initializer.append(numpy_helper.from_array(W, "w"))
case("Scan", model, x=X, steps=SEQUENCES)

model = parse(
    PLAIN
    + """{ h = mine.Outer(x, w) y = mine.Dense<gain = 2.0>(h, v) }
    <domain: "mine", opset_import: ["": 17]> Dense <gain> (a, m) => (r) { r = Gemm<alpha: float = @gain>(a, m) }
    <domain: "mine", opset_import: ["": 17, "mine": 1]> Outer (a, m) => (r) {
        t = mine.Dense<gain = 0.5>(a, m) r = MatMul(t, own) }""",
    domains=["mine"],
    w=W,
    v=V,
)
model.functions[1].node.insert(0, constant("own", V.T))
case("nested functions", model)

for opset in (11, 17):
    case(
        f"contrib operators in opset {opset}",
        parse(
            """net (float[B,S,64] x) => (float[B,S,64] y, float[B,S,64] sum) {
                h = MatMul(x, w) g = com.microsoft.FastGelu(h)
                n, "", "", sum = com.microsoft.SkipLayerNormalization(g, h, gain) y = MatMul(n, v) }""",
            opset,
            w=W,
            v=V,
            gain=GAIN,
            **CONTRIB,
        ),
        x=SEQUENCES,
    )
for opset in (15, 17):
    case(
        f"a spelled-out LayerNorm in opset {opset}",
        parse(
            PLAIN
            + """{ h = MatMul(x, w) m = ReduceMean<axes=[-1]>(h) c = Sub(h, m) p = Pow(c, two)
                   s = ReduceMean<axes=[-1]>(p) e = Add(s, tiny) r = Sqrt(e) n = Div(c, r)
                   g = Mul(n, gain) b = Add(g, gain) y = MatMul(b, v) }""",
            opset,
            w=W,
            v=V,
            gain=GAIN,
            two=np.float32(2),
            tiny=np.float32(1e-5),
        ),
    )
    case(
        f"a spelled-out RMSNorm in opset {opset}",
        parse(
            PLAIN
            + """{ h = MatMul(x, w) p = Pow(h, two) s = ReduceMean<axes=[-1]>(p) e = Add(s, tiny) r = Sqrt(e)
                   n = Div(h, r) g = Mul(n, gain) y = MatMul(g, v) }""",
            opset,
            w=W,
            v=V,
            gain=GAIN,
            two=np.float32(2),
            tiny=np.float32(1e-5),
        ),
    )
for norm in ("LayerNormalization", "SimplifiedLayerNormalization"):
    case(
        f"the runtime's own {norm} in opset 12",
        parse(PLAIN + f"{{ h = MatMul(x, w) n = {norm}<axis=-1>(h, gain) y = MatMul(n, v) }}", 12, w=W, v=V, gain=GAIN),
    )
case(
    "fused attention that returns its cache",
    parse(
        """net (float[B,S,64] x) => (float[B,S,64] y, float[B,4,S,16] keys, float[B,4,S,16] values) {
            q = MatMul(x, w) k = MatMul(x, v)
            y, keys, values = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, x) }""",
        w=W,
        v=V,
        **CONTRIB,
    ),
    x=SEQUENCES,
)

for opset in range(7, 24):
    mean = "ReduceMean<axes=[1]>(h)" if opset < 18 else "ReduceMean(h, one)"
    split = "Split<axis=1>(c)" if opset < 18 else "Split<axis=1, num_outputs=2>(c)"
    model = parse(
        PLAIN
        + f"{{ h = MatMul(x, w) m = {mean} c = Sub(h, m) a, b = {split} s = Softmax(b) y = Concat<axis=1>(s, a) }}",
        opset,
        3 if opset < 9 else 10,
        w=W,
        **({"one": [1]} if opset >= 18 else {}),
    )
    if opset < 11:
        model.graph.input.append(helper.make_tensor_value_info("w", 1, W.shape))
    case(f"opset {opset}", model)
case(
    "old Softmax, Pad, Slice and Upsample",
    parse(
        """net (float[N,64] x) => (float[N,1,8,18] y) {
            h = MatMul(x, w) r = Reshape(h, shape) s = Softmax<axis=2>(r) p = Pad<pads=[0,0,0,1,0,0,0,0]>(s)
            c = Slice<starts=[0], ends=[4], axes=[2]>(p) y = Upsample(c, twice) }""",
        9,
        4,
        w=W,
        shape=[-1, 1, 8, 8],
        twice=np.float32([1, 1, 2, 2]),
    ),
)


def ports(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [(port.name, port.type) for port in (*model.graph.input, *model.graph.output) if port.name not in weights]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_the_answers_and_the_ports_stay(tmp_path, name, precision, target):
    model, feed = CASES[name]
    result = quantized(model, tmp_path, precision, target=target)
    written = onnx.load(result.files[0])
    assert worst_db(model, result, **feed) > LEAST_DB[precision]
    assert ports(written) == ports(model)
    assert result.weights
    assert all(report.stored_as not in ("fp32", "bf16") for report in result.weights)
    if target == "portable" and not any(word in name for word in ("contrib", "fused", "runtime's")):
        onnx.checker.check_model(written, full_check=True)
        assert [entry.domain for entry in written.opset_import] == [""]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_that_computes_in_fp16_keeps_its_types(tmp_path, precision, target):
    model = parse(
        "net (int64[N] i) => (float16[N,64] y) { e = Gather(v, i) y = Gemm<alpha=0.5>(e, w, b) }",
        w=W.astype(np.float16),
        v=V.astype(np.float16),
        b=(GAIN / 50).astype(np.float16),
    )
    assert worst_db(model, quantized(model, tmp_path, precision, target=target), i=np.arange(5)) > LEAST_DB[precision]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("second", PRECISIONS)
@pytest.mark.parametrize("first", PRECISIONS)
def test_our_own_files_can_be_quantized_again(tmp_path, first, second, target):
    model = parse(
        "net (int64[N] i) => (float[N,64] y) { e = Gather(table, i) y = MatMul(e, w) }",
        table=noise(40, 1024),
        w=noise(1024, 64, scale=0.03),
    )
    once = quantized(model, tmp_path, first, target=target)
    twice = onnxpress.quantize(once.files[0], tmp_path / "twice.onnx", precision=second, target=target)
    least = LEAST_DB[second] if first == "fp16" else 35
    assert worst_db(once.files[0], twice, i=np.arange(8)) > least
    if first != "fp16" and "fp16" not in second:
        assert all(report.reason for report in twice.weights)
        assert any("No weight changed" in note for note in twice.notes)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_file_from_another_quantizer_keeps_its_codes(tmp_path, precision):
    model = parse(
        PLAIN
        + """{ q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, codes, z) f = Cast<to=1>(i) h = Mul(f, s)
               y = MatMul(h, w) }""",
        11,
        codes=(W * 100).astype(np.int8),
        w=V,
    )
    result = quantized(model, tmp_path, precision)
    assert reports(result)["codes"].reason == "already quantized"
    assert worst_db(model, result, x=X) > LEAST_DB[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_without_standard_operators_passes_through(tmp_path, precision):
    model = parse(PLAIN + "{ y = ai.onnx.ml.Binarizer(x) }", domains=["ai.onnx.ml"])
    del model.opset_import[0]
    assert worst_db(model, quantized(model, tmp_path, precision), x=X) > 100


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("opset", [9, 17])
def test_metadata_stays(tmp_path, opset, precision):
    model = product(W, opset=opset)
    model.producer_name, model.producer_version, model.domain = "kiln", "0.3", "org.example"
    model.model_version, model.doc_string, model.graph.doc_string = 12, "A model.", "Its graph."
    model.graph.input[0].doc_string, model.graph.output[0].doc_string = "In.", "Out."
    helper.set_model_props(model, {"labels": "ja,nein,größer"})
    written = onnx.load(quantized(model, tmp_path, precision).files[0])
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        assert getattr(written, field) == getattr(model, field)
    assert (written.graph.name, written.graph.doc_string) == ("net", "Its graph.")
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert model.metadata_props[0] in written.metadata_props


def test_a_long_chain_of_views_is_followed(tmp_path):
    chain = " ".join(f"w{step + 1} = Identity(w{step})" for step in range(1500))
    result = quantized(parse(PLAIN + f"{{ {chain} y = MatMul(x, w1500) }}", w0=W), tmp_path)
    assert reports(result)["w0"].stored_as == "int8"


def test_a_weight_inside_a_subgraph_keeps_its_name(tmp_path):
    assert set(reports(quantized(CASES["Scan"][0], tmp_path, exclude="w"))) == {"w", "v"}


@pytest.mark.parametrize("data", ["m.onnx_data", "m.onnx.data", "weights.pb", "parts/0.bin"])
def test_a_data_file_may_have_any_name(tmp_path, data):
    (tmp_path / "parts").mkdir()
    result = onnxpress.quantize(save(product(W), tmp_path / "m.onnx", data), tmp_path / "out.onnx")
    assert db(X @ W, run(result.files[0], x=X)[0]) > 30


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shared", [False, True], ids=["blobs of its own", "shared blobs"])
def test_links_into_the_hub_cache_are_followed(tmp_path, shared, precision):
    repository = tmp_path / "hub" / "models--some--one"
    source = save(product(W), repository / "snapshots" / "abc" / "onnx" / "m.onnx", "m.onnx_data")
    (repository / "blobs").mkdir()
    for number, file in enumerate(sorted(source.parent.iterdir())):
        blob = file.rename(repository / "blobs" / f"hash{number}")
        file.symlink_to(f"../../../blobs/{blob.name}")
        if shared:
            store = tmp_path / "hub" / "blobs" / f"{number:02}"
            store.mkdir(parents=True)
            blob.symlink_to(blob.rename(store / blob.name))
    result = onnxpress.quantize(source, tmp_path / "out.onnx", precision=precision)
    assert db(X @ W, run(result.files[0], x=X)[0]) > LEAST_DB[precision]
