"""Weights that reach their layer through a view, or sit in an Einsum."""

import pytest
from onnx_files import LEAST_DB, PRECISIONS, TARGETS, noise, parse, quantized, reports, worst_db

SHAPES = {"to": [128, -1], "heads": [0, 4, 32], "zero": [0], "stop": [128], "last": [2]}
# The shape that is stored, the graph, and whether the weight can be stored as a plain matrix.
USES = {
    "Reshape": ((8, 16, 128), "m = Reshape(w, to) y = MatMul(x, m)", True),
    "flat": ((128 * 128,), "m = Reshape(w, to) t = Transpose(m) y = MatMul(x, t)", True),
    "Squeeze": ((128, 128, 1), "m = Squeeze(w, last) y = Gemm<transB=1>(x, m)", True),
    "chain": ((128, 4, 32), "u = Unsqueeze(w, zero) m = Flatten<axis=2>(u) y = MatMul(x, m)", True),
    "shared": ((128, 4, 32), "a = Reshape(w, to) b = Flatten(w) h = MatMul(x, a) y = MatMul(h, b)", False),
    "transposed heads": ((4, 128, 32), "t = Transpose<perm=[1,0,2]>(w) m = Reshape(t, to) y = MatMul(x, m)", False),
    "Split": ((128, 256), "a, b = Split<axis=1>(w) h = MatMul(x, a) y = MatMul(h, b)", False),
    "Slice": ((160, 128), "m = Slice(w, zero, stop) y = MatMul(x, m)", False),
    "Einsum": ((128, 16, 8), 'e = Einsum<equation="bi,ihd->bhd">(x, w) y = Flatten(e)', False),
    "Einsum first": ((128, 4, 32), 'r = Reshape(x, heads) y = Einsum<equation="ohd,bhd->bo">(w, r)', False),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS[:3])
@pytest.mark.parametrize("use", USES)
def test_it_is_quantized(tmp_path, use, precision, target):
    shape, body, is_plain = USES[use]
    model = parse(f"net (float[N,128] x) => (float[N,128] y) {{ {body} }}", w=noise(*shape, scale=0.1), **SHAPES)
    result = quantized(model, tmp_path, precision, target=target)
    assert reports(result)["w"].stored_as == (precision if is_plain else "int8-weights")
    assert result.size < 0.35 * result.original_size
    assert worst_db(model, result, x=noise(3, 128)) > LEAST_DB[precision]


def test_a_view_that_leads_to_no_layer_is_left_alone(tmp_path):
    text = "net (float[128,128] x) => (float[128,128] y) { m = Slice(w, zero, stop) y = Add(x, m) }"
    (report,) = quantized(parse(text, w=noise(160, 128), **SHAPES), tmp_path).weights
    assert (report.stored_as, report.reason) == ("fp32", "read as it is by Slice")
