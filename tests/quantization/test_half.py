"""fp16's rules. ONNX Runtime widens fp16 on a CPU and would hide overflows, so the reference evaluator runs these."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_files import db, initializers, noise, parse, product, quantized, reports, run

W, X = noise(64, 64, scale=0.1), noise(3, 64)


def halved(folder, model, **feed):
    """The result, and how close its answer is in true fp16 arithmetic."""
    result = quantized(model, folder, "fp16")
    onnx.checker.check_model(result.files[0], full_check=True)
    return result, db(run(model, **feed)[0], ReferenceEvaluator(str(result.files[0])).run(None, feed)[0])


@pytest.mark.parametrize("low", [-1e9, np.finfo("f4").min, -np.inf])
@pytest.mark.parametrize(
    "masking", ["s = Where(keep, h, low)", "m = Where(keep, zero, low) a = Add(h, m) s = Add(a, m)"]
)
def test_a_mask_is_clamped_and_still_hides(tmp_path, masking, low):
    text = f"net (float[N,64] x, bool[N,64] keep) => (float[N,64] y) {{ h = MatMul(x, w) {masking} y = Softmax(s) }}"
    result, closeness = halved(tmp_path, parse(text, w=W, low=np.float32(low), zero=np.float32(0)), x=X, keep=X > 0)
    assert closeness > 50
    assert -32000 < initializers(result.files[0])["low"] < -10000


@pytest.mark.parametrize("square", ["Pow(h, two)", "Mul(h, h)"])
def test_a_spelled_out_norm_keeps_its_statistics_in_fp32(tmp_path, square):
    text = f"""net (float[N,64] x) => (float[N,64] y) {{
        h = MatMul(x, w) s = {square} m = ReduceMean<axes=[-1]>(s) r = Sqrt(m) n = Div(h, r) y = MatMul(n, w) }}"""
    result, closeness = halved(tmp_path, parse(text, w=W, two=np.float32(2)), x=X * 2000)
    assert closeness > 50
    assert reports(result)["w"].stored_as == "fp16"


@pytest.mark.parametrize("view", ["Identity(w)", "Transpose(w)", "Cast<to=1>(w)", "Reshape(w, shape)"])
@pytest.mark.parametrize("scale", [1e7, 1e-7])
def test_a_weight_out_of_range_stays_in_fp32(tmp_path, scale, view):
    text = f"net (float[N,64] x) => (float[N,64] y) {{ v = {view} y = MatMul(x, v) }}"
    result, closeness = halved(tmp_path, parse(text, w=W * np.float32(scale), shape=[64, 64]), x=X)
    assert closeness > 100
    assert "fp16" in reports(result)["w"].reason


def test_resize_keeps_its_scales_in_fp32(tmp_path):
    text = 'net (float[N,64] x) => (float[N,M] y) { h = MatMul(x, w) y = Resize(h, "", scales) }'
    scales = np.float32([1, 1.999999])
    result, closeness = halved(tmp_path, parse(text, w=W, scales=scales), x=X)
    assert closeness > 50
    np.testing.assert_array_equal(initializers(result.files[0])["scales"], scales, strict=True)


def test_a_weight_in_fp16_already_says_so(tmp_path):
    assert quantized(product(W.astype("f2")), tmp_path, "fp16").weights[0].reason == "already fp16"
