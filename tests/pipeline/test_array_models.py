"""ONNX files without a task: whatever their inputs and outputs, they are measured rightly or refused."""

import numpy as np
import onnx
import pytest
from tiny_models import chain_data

import onnxpress


def save(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    weights = {"w": np.random.default_rng(0).standard_normal((64, 64)), **weights}
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array, np.float32), name))
    model.graph.node[0].doc_string = "/home/someone/train.py"
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path


def test_a_scalar_input_and_a_sequence_output(tmp_path):
    text = """(float[n,64] x, float heat) => (float[n,64] y, seq(float) rows)
        { h = MatMul(x, w) y = Mul(h, heat) rows = SplitToSequence(y) }"""
    data = [feed | {"heat": np.array(0.5, np.float32)} for feed in chain_data()]
    model = save(tmp_path / "m/model.onnx", text)
    assert onnxpress.build(model, tmp_path / "random").passed is None
    result = onnxpress.build(model, tmp_path / "out", data=data)
    assert result.passed
    (prediction,) = onnxpress.run(result.bundle, {"x": np.ones((2, 64)), "heat": 2})
    assert np.shape(prediction.outputs["rows"]) == (2, 1, 64)
    assert b"someone" not in (result.bundle / result.files[0].path).read_bytes()


def test_a_model_with_no_numbers_to_measure_is_refused(tmp_path):
    text = "(float[n,64] x) => (string[n,64] y) { h = MatMul(x, w) y = Cast<to=8>(h) }"
    with pytest.raises(onnxpress.OnnxpressError, match="array of numbers"):
        onnxpress.build(save(tmp_path / "m/model.onnx", text), tmp_path / "out")


def test_a_loud_output_hides_no_quiet_one(tmp_path):
    text = """(float[n,64] x) => (float[n,64] boxes, float[n,64] scores)
        { boxes = MatMul(x, w) scores = Mul(x, gain) }"""
    right, wrong = (save(tmp_path / f"{gain}.onnx", text, gain=gain) for gain in (0.001, -0.001))
    assert onnxpress.verify(right, wrong).comparisons[0].fidelity.agreement == pytest.approx(-1)


def test_dropped_outputs_do_not_count_nor_do_padded_positions_that_were_dropped(tmp_path):
    inputs = "(float[b,s,64] x, int64[b,s] attention_mask)"
    full = save(tmp_path / "a.onnx", inputs + " => (float[b,s,64] y, float[b,s,64] z) { y = MatMul(x, w) z = Neg(y) }")
    zeroed = """ => (float[b,s,64] y) <int64[1] last = {2}>
        { h = MatMul(x, w) m = Cast<to=1>(attention_mask) u = Unsqueeze(m, last) y = Mul(h, u) }"""
    unannounced, dropped = save(tmp_path / "b.onnx", inputs + zeroed), tmp_path / "c.onnx"
    assert onnxpress.verify(full, unannounced, min_agreement=1).passed is False
    onnxpress.optimize(unannounced, dropped, drop_padding=True)
    assert onnxpress.verify(full, dropped, min_agreement=1).passed


def test_real_feeds_serve_a_model_that_takes_no_made_up_ones(tmp_path):
    text = """(float[b,samples] x) => (float[n,64] y) <int64[2] frames = {-1, 64}>
        { f = Reshape(x, frames) y = MatMul(f, w) }"""
    data = [{"x": row} for row in np.random.default_rng(1).standard_normal((12, 1, 640)).astype(np.float32)]
    result = onnxpress.build(save(tmp_path / "m/model.onnx", text), tmp_path / "out", data=data)
    assert result.passed
    assert onnxpress.verify(result.bundle).passed
    assert data[1]["x"].tobytes() not in (result.bundle / "reference/arrays.npz").read_bytes()
