"""Power spectra, angles from positions, and the fp16 form that ONNX Runtime cannot load."""

import subprocess
import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_files import PRECISIONS, db, noise, parse, quantized, reports, run, save

import onnxpress

ANGLES = 2 * np.pi * np.outer(np.arange(65), np.arange(128)) / 128
COS, SIN = ((wave(ANGLES) * np.hanning(128)).astype("f4")[:, None] for wave in (np.cos, np.sin))
BANK = np.maximum(0, 1 - abs(np.arange(65)[:, None] - np.linspace(2, 62, 32)) / 3).astype("f4")
SOUND = (9000 * np.sin(np.arange(1024, dtype="f4") * 0.3) + noise(1024, scale=3))[None, None]
PARTS = "re = Conv<strides=[64]>(x, cos) im = Conv<strides=[64]>(x, sin)"
FILTER = "t = Transpose<perm=[0,2,1]>(p) m = MatMul(t, bank)"
SPECTRA = {
    "Pow": f"{PARTS} a = Pow(re, two) b = Pow(im, two) p = Add(a, b) {FILTER}",
    "magnitude": f"{PARTS} a = Mul(re, re) b = Mul(im, im) s = Add(a, b) p = Sqrt(s) {FILTER}",
    "norm": f"{PARTS} c = Concat<axis=0>(re, im) n = ReduceL2<axes=[0]>(c) p = Pow(n, two) {FILTER}",
    "Abs": f"{PARTS} p = Abs(re) {FILTER}",
    "bank on the left": f"""{PARTS} c = Concat<axis=0>(re, im) p = ReduceSumSquare<axes=[0]>(c)
        b = Transpose(bank) l = MatMul(b, p) m = Transpose<perm=[0,2,1]>(l)""",
    "Einsum": f'{PARTS} a = Mul(re, re) b = Mul(im, im) p = Add(a, b) m = Einsum<equation="bft,fm->btm">(p, bank)',
}


def log_mel(spectrum):
    text = f"""net (float[1,1,S] x) => (float[1,F,32] logs, float[1,F,64] y) {{
        {SPECTRA[spectrum]} f = Max(m, floor) logs = Log(f) y = MatMul(logs, w) }}"""
    return parse(text, cos=COS, sin=SIN, bank=BANK, w=noise(32, 64), two=np.float32(2), floor=np.float32(1e-10))


def rotary(angles):
    text = f"""net (float[N,64] x, int64[N,1] position_ids) => (float[N,64] c, float[N,64] y) {{
        p = Cast<to=1>(position_ids) {angles} c = Cos(a) q = MatMul(x, w) y = Mul(q, c) }}"""
    rates = (1e4 ** -(np.arange(64) / 64)).astype("f4")[None]
    return parse(text, rates=rates, table=np.arange(7100, dtype="f4")[:, None] * rates, w=noise(64, 64), one=[1])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_a_spectrum_and_its_filter_bank_stay_in_float(tmp_path, spectrum, precision):
    model = log_mel(spectrum)
    result = quantized(model, tmp_path, precision)
    assert db(run(model, x=SOUND)[0], run(result.files[0], x=SOUND)[0]) > 100
    assert "spectrum" in reports(result)["cos"].reason and "spectrum" in reports(result)["bank"].reason
    assert reports(result)["w"].stored_as != "fp32"


@pytest.mark.parametrize("precision", ["int8", "int8-weights", "fp16"])
@pytest.mark.parametrize(
    "angles",
    [
        "a = MatMul(p, rates)",
        'a = Einsum<equation="ni,if->nf">(p, rates)',
        "s = Shape(p) e = Expand(p, s) t = Transpose(e) r = Transpose(rates) m = MatMul(r, t) a = Transpose(m)",
        "i = Squeeze(position_ids, one) a = Gather(table, i)",
    ],
    ids=["MatMul", "Einsum", "transposed", "table"],
)
def test_angles_are_right_at_long_positions(tmp_path, angles, precision):
    model, feed = rotary(angles), {"x": noise(9, 64), "position_ids": np.arange(7001, 7010)[:, None]}
    result = quantized(model, tmp_path, precision, target="portable")
    # ONNX Runtime widens fp16 on a CPU, and the reference evaluator does not.
    answers = ReferenceEvaluator(str(result.files[0])).run(None, feed)
    assert db(run(model, **feed)[0], answers[0]) > 60
    assert reports(result)["w"].stored_as == precision


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_build_keeps_them_in_float_too(tmp_path, precision):
    sounds = [{"x": SOUND + noise(1, 1, 1024, seed=seed)} for seed in range(16)]
    places = [{"x": noise(9, 64, seed=seed), "position_ids": np.arange(9)[:, None]} for seed in range(16)]
    far = places[0] | {"position_ids": np.arange(7001, 7010)[:, None]}
    for name, model, data, feed in (
        ("sound", log_mel("Pow"), sounds, {"x": SOUND}),
        ("rotary", rotary("a = MatMul(p, rates)"), places, far),
    ):
        source = save(model, tmp_path / name / "model.onnx")
        result = onnxpress.build(source, tmp_path / name / "out", precision=precision, data=data, search_seconds=0)
        assert db(run(model, **feed)[0], run(result.bundle / result.files[0].path, **feed)[0]) > 60


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(
    "between",
    [
        "s = Mul(h, h) m = ReduceMean<axes=[-1]>(s) r = Sqrt(m) n = Div(h, r) y = MatMul(n, v)",
        "r = Relu(h) n = Mul(r, r) y = MatMul(n, v)",
        "g = MatMul(h, v) s = Sin(g) y = Add(g, s)",
        "g = MatMul(h, v) m = Max(g, one) y = Log(m)",
    ],
    ids=["RMS norm", "squared ReLU", "Snake", "SPLADE"],
)
def test_ordinary_squares_sines_and_logarithms_do_not_match(tmp_path, between, precision):
    text = f"net (int64[N] ids) => (float[N,64] y) {{ x = Gather(table, ids) h = MatMul(x, w) {between} }}"
    model = parse(text, table=noise(99, 64), w=noise(64, 64), v=noise(64, 64, seed=1), one=np.float32(1))
    assert [report.stored_as for report in quantized(model, tmp_path, precision).weights] == [precision] * 3


def test_a_transposed_batch_axis_before_a_matmul_loads_in_fp16(tmp_path):
    heads = {name: f"s = {name}<hidden_size=32>(x, w, w) q = Squeeze(s, one)" for name in ("RNN", "GRU", "LSTM")}
    heads["views"] = "m = MatMul(x, h) u = Unsqueeze(m, one) q = Squeeze(u, one)"
    tails = [
        "t = Transpose<perm=[1,0,2]>(q) y = MatMul(t, h)",
        "t = Transpose<perm=[1,2,0]>(q) y = MatMul(h, t)",
        "t = Transpose<perm=[1,0,2]>(q) d = Dropout(t) e = Mul(d, half) y = MatMul(e, h)",
        "a = Transpose<perm=[1,2,0]>(q) r = Relu(a) t = Transpose<perm=[0,2,1]>(r) y = MatMul(t, h)",
    ]
    made = []
    for name, head in heads.items():
        for tail in tails:
            w = noise(1, 32 * {"LSTM": 4, "GRU": 3}.get(name, 1), 32, scale=0.1)
            text = f"net (float[T,B,32] x) => (float[A,C,D] y) {{ {head} {tail} }}"
            model = parse(text, w=w, h=noise(32, 32), one=[1], half=np.float32(0.5))
            made.append((model, quantized(model, tmp_path / str(len(made)), "fp16")))
    # In a process of its own first, since a failure would be that process's death.
    loading = "import sys, onnxruntime; [onnxruntime.InferenceSession(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", loading, *(result.files[0] for _, result in made)], check=True)
    for model, result in made:
        assert {report.stored_as for report in result.weights} == {"fp16"}
        assert db(run(model, x=noise(5, 2, 32))[0], run(result.files[0], x=noise(5, 2, 32))[0]) > 45
