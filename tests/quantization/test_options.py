"""The options, the report, and the promise of the same bytes."""

import numpy as np
import pytest
from onnx_files import PRECISIONS, TARGETS, initializers, noise, parse, product, quantized, reports, snapshot, worst_db

from onnxpress import OnnxpressError
from onnxpress.graph import tensor_writer, tensors

MODEL = parse(
    """net (int64[N] i) => (float[N,70] y) {
        [look] e = Gather(table, i) [first] h = MatMul(e, up) t = Transpose(down) [second] y = Gemm(h, t) }""",
    table=noise(99, 70),
    up=noise(70, 131, scale=0.1),
    down=noise(70, 131, seed=1, scale=0.1),
)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_bytes_do_not_depend_on_threads_or_bands(tmp_path, monkeypatch, precision, target, external):
    options = {"precision": precision, "target": target, "external_data": external}
    planned = quantized(MODEL, tmp_path, dry_run=True, **options)
    assert not (tmp_path / "out").exists()
    written = quantized(MODEL, tmp_path, threads=1, **options)
    first = snapshot(tmp_path / "out")
    assert (planned.size, planned.weights) == (sum(map(len, first.values())), written.weights)
    assert (planned.written, written.written, len(first)) == (False, True, 1 + external)
    monkeypatch.setattr(tensors, "BAND_VALUES", 500)
    monkeypatch.setattr(tensors, "CROSS_BAND_VALUES", 900)
    monkeypatch.setattr(tensor_writer, "JOB_VALUES", 2000)
    quantized(MODEL, tmp_path, threads=3, **options)
    assert snapshot(tmp_path / "out") == first


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"exclude": "up"}, {"up"}),
        ({"exclude": "d*"}, {"down"}),
        ({"exclude": "second"}, {"down"}),
        ({"exclude": ["Gather", "MatMul"]}, {"table", "up"}),
        ({"include": "Gemm"}, {"table", "up"}),
        ({"include": ["table", "up"], "exclude": "look"}, {"table", "down"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_patterns_leave_weights_exactly_as_they_were(tmp_path, precision, options, left):
    result = quantized(MODEL, tmp_path, precision, **options)
    assert {report.name for report in result.weights if report.stored_as == "fp32"} == left
    before, after = initializers(tmp_path / "source.onnx"), initializers(result.files[0])
    for name in left:
        assert "clude" in reports(result)[name].reason
        np.testing.assert_array_equal(after[name], before[name], strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "Unknown precision"),
        ({"target": "toaster"}, "Unknown target"),
        ({"granularity": "row"}, "Unknown granularity"),
        ({"precision": "int4", "block_size": 48}, "Unknown block size"),
        ({"precision": "int4", "granularity": "tensor"}, "no kernel"),
        ({"granularity": "channel", "block_size": 32}, "means nothing"),
        ({"precision": "fp16", "symmetric": False}, "no scales"),
        ({"exclude": "typo"}, "matches no weight"),
        ({"threads": 0}, "--threads"),
        ({"max_memory": "1MB"}, "Allow at least"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, message):
    with pytest.raises(OnnxpressError, match=message):
        quantized(MODEL, tmp_path, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("weight", "use"),
    [
        (noise(64, 64), "Exp(w)"),
        (noise(64, 64, dtype="f8"), "MatMul(w, w)"),
        (noise(64, 64, dtype="i8"), "Gather(w, i)"),
        (noise(64, 64) > 0, "Gather(w, i)"),
        (np.full((64, 64), "word", object), "Gather(w, i)"),
    ],
    ids=["another operator", "fp64", "int64", "bool", "string"],
)
def test_a_weight_that_is_left_alone_has_a_reason(tmp_path, precision, weight, use):
    result = quantized(
        parse(f"net (int64[1] i) => (int64[2] y) {{ h = {use} y = Shape(h) }}", w=weight), tmp_path, precision
    )
    assert result.weights[0].reason not in ("", "already quantized")
    assert any("No weight changed" in note for note in result.notes)
    np.testing.assert_array_equal(initializers(result.files[0])["w"], weight)


@pytest.mark.parametrize(("shape", "block_size"), [((64, 16), 32), ((2, 40000), 32), ((16, 5000), 256)])
def test_a_weight_that_would_gain_nothing_is_left_alone(tmp_path, shape, block_size):
    (report,) = quantized(product(noise(*shape)), tmp_path, "int4", block_size=block_size).weights
    assert (report.stored_as, bool(report.reason)) == ("fp32", True)


@pytest.mark.parametrize("precision", ["int8", "int4", "int4-fp16"])
def test_a_convolution_falls_back_to_eight_bit_weights(tmp_path, precision):
    text = "net (float[1,4,3] x) => (float[1,1024,1] y) { y = Conv(x, w) }"
    gain = np.logspace(-6, 0, 1024, dtype="f4")[:, None, None]
    model = parse(
        text.replace("y = Conv(x, w)", "c = Conv(x, w) y = Div(c, gain)"), w=noise(1024, 4, 3) * gain, gain=gain[:, 0]
    )
    result = quantized(model, tmp_path, precision, exclude="Div")
    assert (reports(result)["w"].stored_as, result.notes[:-1]) == ("int8-weights", ())
    assert initializers(result.files[0])["w.scale"].dtype == np.float32
    assert worst_db(model, result, x=noise(1, 4, 3)) > 25
