"""What `quantize` does with no options. Nothing checks the result, so it must be right for inputs of any size."""

import shlex

import numpy as np
import onnx
import pytest
from onnx_files import db, initializers, noise, parse, product, quantized, run, worst_db

import onnxpress

EVERY_TARGET = ("cpu", "web", "gpu", "portable")
W, X = noise(64, 96), noise(40, 64)
SIZES = {
    "one large feature": np.where(np.arange(64) == 5, 5e4, 1),
    "one small feature": np.where(np.arange(64) == 5, 1e-5, 1),
    "every size": np.random.default_rng(0).permutation(np.logspace(-5, 5, 64)),
}
# Each is x @ w, given a way to store w.
LAYERS = {
    "MatMul": ("y = MatMul(x, w)", lambda w: w),
    "Gemm": ("y = Gemm<transB=1>(x, w)", lambda w: w.T),
    "on the left": ("t = Transpose(x) p = MatMul(w, t) y = Transpose(p)", lambda w: w.T),
    "Einsum": ('y = Einsum<equation="bi,io->bo">(x, w)', lambda w: w),
    "Conv": ("u = Unsqueeze(x, last) c = Conv(u, w) y = Flatten(c)", lambda w: w.T[..., None]),
    "two readers": ('a = MatMul(x, w) b = Einsum<equation="bi,io->bo">(x, w) y = Mean(a, b)', lambda w: w),
}


def by_default(model, folder, **options):
    return quantized(model, folder, None, **options)


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_activations_are_not_rounded(tmp_path, target):
    """The weight rounds without loss and ignores a huge feature, so all error would come from rounding the input."""
    weight, x = np.sign(W), X.copy()
    weight[5], x[:, 5] = 0, 1e6
    result = by_default(product(weight), tmp_path, target=target)
    assert result.precision == result.weights[0].stored_as == "int8-weights"
    assert db(x @ weight, run(result.files[0], x=x)[0]) > 100


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("features", SIZES)
def test_features_of_very_different_sizes_survive(tmp_path, features, layer, target):
    sizes, (body, stored) = SIZES[features].astype("f4"), LAYERS[layer]
    model = parse(f"net (float[N,64] x) => (float[N,96] y) {{ {body} }}", w=stored(W / sizes[:, None]), last=[2])
    result = by_default(model, tmp_path, target=target)
    assert result.size < 0.42 * result.original_size
    assert db(X @ W, run(result.files[0], x=X * sizes)[0]) > 35


def test_a_loud_column_and_quiet_rows_survive_together(tmp_path):
    rows, columns = SIZES["every size"].astype("f4"), np.where(np.arange(96) == 7, 1e4, 1).astype("f4")
    result = by_default(product(W / rows[:, None] * columns), tmp_path)
    assert db(X @ W, run(result.files[0], x=X * rows)[0] / columns) > 33


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_a_tied_table_keeps_its_quiet_columns(tmp_path, target):
    sizes = SIZES["every size"].astype("f4")
    text = """net (int64[M] i, float[N,64] x) => (float[M,64] e, float[N,96] y) {
        e = Gather(w, i) t = Transpose(w) y = MatMul(x, t) }"""
    result = by_default(parse(text, w=W.T / sizes), tmp_path, target=target)
    rows, products = run(result.files[0], i=np.arange(96), x=X * sizes)
    assert min(db(W.T, rows * sizes), db(X @ W, products)) > 35


def test_a_model_in_fp16_does_not_overflow_for_being_balanced(tmp_path):
    sizes = np.where(np.arange(64) == 5, 1e-4, 1)[:, None]
    text = "net (float16[N,64] x) => (float16[N,96] y) { y = MatMul(x, w) }"
    model = parse(text, w=(W / 1000 / sizes).astype("f2"))
    assert worst_db(model, by_default(model, tmp_path), x=(X * 100).astype("f2")) > 35


@pytest.mark.parametrize("columns", [1, np.logspace(-4, 4, 96, dtype="f4")], ids=["even", "uneven columns"])
def test_rows_of_one_size_get_no_factors(tmp_path, columns):
    result = by_default(product(W * columns), tmp_path)
    assert [node.op_type for node in onnx.load(result.files[0]).graph.node] == ["MatMulNBits"]
    assert set(initializers(result.files[0])) == {"w.codes", "w.scale"}


def test_a_row_is_not_shrunk_for_one_outlier(tmp_path):
    weight = noise(64, 512)
    weight[5, 0] = 300
    result = by_default(product(weight), tmp_path)
    assert db(weight[5, 1:], run(result.files[0], x=np.eye(64, dtype="f4"))[0][5, 1:]) > 40


def test_it_says_that_nothing_was_checked_and_its_command_checks(tmp_path):
    result = by_default(product(W), tmp_path / "a folder")
    said, _, command = result.notes[-1].partition(": ")
    program, action, original, small, flag, _ = shlex.split(command)
    assert "Nothing was checked" in said and (program, action, flag) == ("onnxpress", "verify", "--data")
    assert onnxpress.verify(original, small, data=[{"x": row[None]} for row in X]).passed
