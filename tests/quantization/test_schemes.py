"""What ONNX Runtime computes from each stored format, against a decoder written here in NumPy."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_files import (
    LEAST_DB,
    PRECISIONS,
    TARGETS,
    db,
    initializers,
    noise,
    parse,
    product,
    quantized,
    quick,
    run,
    session,
)

from onnxpress import precisions
from onnxpress.graph.tensors import InMemory
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import PAIR_LIMIT, ChannelFormat
from onnxpress.quantization.schemes import SCHEMES, find_scheme
from onnxpress.quantization.settings import BLOCK_SIZES, GRANULARITIES

CHANNELS, DEPTH = 37, 275  # an odd number of blocks at most sizes, and a short last one
MATRIX = noise(CHANNELS, DEPTH) * np.linspace(0.05, 0.2, CHANNELS, dtype=np.float32)[:, None] + np.float32(0.02)
MATRIX[4] = 0
FORMATS = [
    pytest.param(
        precision.name,
        {"granularity": granularity, "block_size": size, "symmetric": symmetric, "target": target},
        id=f"{precision.name}-{target}-{granularity}{size or ''}-{'symmetric' if symmetric else 'asymmetric'}",
    )
    for precision in precisions.PRECISIONS
    if precision.scheme
    for granularity in find_scheme(precision.scheme).granularities
    for size in (BLOCK_SIZES if granularity == "block" else [None])
    for symmetric in (True, False)
    for target in TARGETS
]
# Each takes the identity or every row number, and so returns the matrix itself.
ROWS, EYE = np.arange(CHANNELS), np.eye(DEPTH, dtype=np.float32)
USES = {
    "product": (product(MATRIX.T), {"x": EYE}),
    "Gemm": (parse("net (float[N,275] x) => (float[N,37] y) { y = Gemm<transB=1>(x, w) }", w=MATRIX), {"x": EYE}),
    "table": (parse("net (int64[N] i) => (float[N,275] e) { e = Gather(w, i) }", w=MATRIX), {"i": ROWS}),
    "tied": (
        parse(
            "net (int64[M] i, float[N,275] x) => (float[M,275] e, float[N,37] y)"
            "{ e = Gather(w, i) t = Transpose(w) y = MatMul(x, t) }",
            w=MATRIX,
        ),
        {"i": ROWS, "x": EYE},
    ),
    "convolution": (
        parse(
            "net (float[N,55,5] x) => (float[N,37] y) { c = Conv(x, w) y = Flatten(c) }", w=MATRIX.reshape(37, 55, 5)
        ),
        {"x": EYE.reshape(-1, 55, 5)},
    ),
}


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)


def decode(stored, bits, block_size):
    """The stored weight, with one channel a row."""
    codes, scale, zero = stored["w.codes"], stored["w.scale"].astype(np.float64), stored.get("w.zero_point")
    if scale.ndim < 2:
        codes = (codes if len(codes) == CHANNELS else codes.T).reshape(CHANNELS, DEPTH).astype(int)
        return (codes - (0 if zero is None else zero.reshape(-1, 1))) * scale.reshape(-1, 1)
    if codes.ndim == 3:  # packed bytes, as MatMulNBits has them
        codes = nibbles(codes) if bits == 4 else codes.reshape(CHANNELS, -1)
        zero = np.full(scale.shape, 2 ** (bits - 1)) if zero is None else nibbles(zero) if bits == 4 else zero
    zero = np.zeros(scale.shape) if zero is None else zero.astype(int)[:, : scale.shape[1]]
    return ((codes.astype(int) - zero.repeat(block_size, 1)) * scale.repeat(block_size, 1))[:, :DEPTH]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("precision", "options"), FORMATS)
def test_the_runtime_computes_what_the_codes_say(tmp_path, precision, options, use):
    model, feed = USES[use]
    result = quantized(model, tmp_path, precision, **options)
    stored = initializers(result.files[0])
    assert [name for name in stored if "codes" in name] == ["w.codes"]
    decoded = decode(stored, 4 if result.weights[0].stored_as == "int4" else 8, options["block_size"]).astype("f4")
    assert db(MATRIX, decoded) > (18 if "int4" in precision else 30)
    assert not decoded[4].any()
    for output in run(result.files[0], **feed):
        assert db(decoded, output if len(output) == CHANNELS else output.T) > (60 if "fp16" in precision else 100)
    if options["target"] == "portable":
        onnx.checker.check_model(result.files[0], full_check=True)
        assert {node.domain for node in onnx.load(result.files[0]).graph.node} == {""}


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_every_scheme_can_be_found_and_asked_for(scheme):
    assert find_scheme(scheme.name) is scheme
    assert scheme.granularities and set(scheme.granularities) <= set(GRANULARITIES)
    assert precisions.find_precision(scheme.name).scheme == scheme.name


@quick
@given(st.integers(1, 70), st.integers(1, 9), st.floats(-3, 3), st.integers(-20, 20), st.integers(0, 1), st.booleans())
def test_no_two_neighbouring_codes_overflow_sixteen_bits(depth, channels, mean, exponent, axis, per_tensor):
    weight = (noise(channels, depth, scale=0.2) + np.float32(mean)) * np.float32(10.0**exponent)
    format = ChannelFormat(per_tensor=per_tensor, bounded_pairs=True)
    codes = format.encode(InMemory(weight.T if axis else weight), axis, "w").codes.numpy().astype(int)
    codes = codes if axis else codes.T
    assert np.abs(codes[:-1:2] + codes[1::2]).max(initial=0) <= PAIR_LIMIT


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("target", TARGETS)
def test_large_products_of_one_sign_do_not_saturate(tmp_path, target, symmetric):
    weight, x = np.full((129, 40), -2, np.float32), np.full((2, 129), 3, np.float32)
    result = quantized(product(weight), tmp_path, target=target, symmetric=symmetric)
    assert db(x @ weight, run(result.files[0], x=x)[0]) > 35


def test_the_int4_search_beats_taking_the_extremes():
    blocks = noise(500, 32)
    rounded = BlockFormat(4, 32).round(blocks, "w")
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.clip(np.rint(blocks / scale), -8, 7) * scale
    assert db(blocks, (rounded.steps * rounded.grid.scale).astype("f4")) > db(blocks, plain) + 0.3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
class TestInputs:
    def test_a_row_does_not_feel_its_neighbours(self, tmp_path, precision, target):
        model = session(quantized(product(MATRIX.T), tmp_path, precision, target=target).files[0])
        x = noise(4, DEPTH) * np.float32([[0.01], [300], [0], [1]])
        together = model.run(None, {"x": x})[0]
        assert not together[2].any()
        for row in (0, 1, 3):
            assert db(model.run(None, {"x": x[row : row + 1]})[0][0], together[row]) > 60

    @pytest.mark.parametrize("leading", [(), (0,), (2, 0), (0, 3), (2, 1, 3)], ids=str)
    def test_any_rank_and_no_rows(self, tmp_path, precision, target, leading):
        axes = [f"d{axis}" for axis in range(len(leading))]
        ids, wide, narrow = (f"[{','.join(axes + last)}]" if axes + last else "" for last in ([], ["275"], ["37"]))
        model = parse(
            f"net (int64{ids} i, float{wide} x) => (float{wide} e, float{narrow} y)"
            "{ e = Gather(table, i) y = MatMul(x, w) }",
            table=MATRIX,
            w=MATRIX.T,
        )
        i, x = np.full(leading, -2), noise(*leading, DEPTH)
        rows, products = run(quantized(model, tmp_path, precision, target=target).files[0], i=i, x=x)
        assert db(MATRIX[i], rows) > LEAST_DB[precision]
        assert db(x @ MATRIX.T, products) > LEAST_DB[precision]


def test_the_plainest_form_is_one_dequantize_and_one_product(tmp_path):
    path = quantized(product(MATRIX.T), tmp_path, "int8-weights", target="portable", granularity="tensor").files[0]
    nodes, stored = onnx.load(path).graph.node, initializers(path)
    assert [node.op_type for node in nodes] == ["DequantizeLinear", "MatMul"]
    assert list(nodes[0].input) == ["w.codes", "w.scale"]
    assert stored["w.codes"].dtype == np.int8
    np.testing.assert_allclose(stored["w.scale"], np.abs(MATRIX).max() / 127, rtol=1e-6, strict=True)
    np.testing.assert_allclose(stored["w.codes"], MATRIX.T / stored["w.scale"], atol=0.501)
