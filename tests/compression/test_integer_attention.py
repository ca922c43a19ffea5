"""int8 attention, and batches that run in pieces."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
import transformers
from rewrite_kit import KEYS, PADDING_BIAS, floats, graph, rewritten, run
from tiny_models import WORDS

import onnxpress
from onnxpress.compression.attention import calibrate_attention, marked_as_integer
from onnxpress.compression.finishing import finished
from onnxpress.compression.workbench import Workbench
from onnxpress.graph.layout import to_bytes
from onnxpress.precisions import FP32, find_precision
from onnxpress.quantization.settings import Settings
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.tensors import sqnr
from onnxpress.targets import CPU

INT8 = find_precision("int8")


def attention(size=64, mask="", scores="biased = Identity(scaled)", last="y = Identity(out)"):
    layer = f"""
        #0 = MatMul(x, @w#(32,{2 * size}))  #1 = Add(#0, @b#({2 * size}))
        #2 = Reshape(#1, $[0,0,2,{size}])  # = Transpose<perm=[0,2,1,3]>(#2)
    """
    body = "".join(layer.replace("#", name) for name in "qkv")
    body += f"""{mask}
        kt = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, kt)  scaled = Mul(scores, $0.02)  {scores}
        p = Softmax<axis=-1>(biased)  mixed = MatMul(p, v)  back = Transpose<perm=[0,2,1,3]>(mixed)
        joined = Reshape(back, $[0,0,{2 * size}])  out = MatMul(joined, @wo({2 * size},32))  {last}
    """
    return graph("float[B,S,32] x" + ", int64[B,S] attention_mask" * bool(mask), "float[B,S,32] y", body, opset=21)


MASKED = {"mask": KEYS + PADDING_BIAS, "scores": "biased = Add(scaled, bias)"}


def feed(rows, length, seed=1):
    return {"x": floats(rows, length, 32, seed=seed), "attention_mask": np.ones((rows, length), np.int64)}


@pytest.fixture
def calibrated(tmp_path):
    def calibrate(proto, length=200):
        model = rewritten(proto).model
        with Sandbox() as sandbox:
            feeds = [feed(1, length, seed) for seed in range(2, 10)]
            return model, calibrate_attention(model, Workbench(tmp_path, sandbox, CPU), feeds)

    return calibrate


def lowered(model, scales, precision=FP32, **settings):
    marked = marked_as_integer(model, scales, list(scales))
    return onnx.load_from_string(to_bytes(finished(marked, Settings(precision, CPU, **settings))[0]))


def operators(graph):
    inner = (name for node in graph.node for item in node.attribute for name in operators(item.g))
    return [*(node.op_type for node in graph.node), *inner]


@pytest.mark.parametrize("precision", [FP32, INT8], ids=["float linears", "int8 linears"])
@pytest.mark.parametrize("options", [{}, MASKED], ids=["dense", "packed"])
@pytest.mark.parametrize("length", [1, 200, 900])
def test_it_is_close_at_any_length_and_no_row_moves_another(calibrated, options, length, precision):
    original = attention(**options)
    proto, batch = lowered(*calibrated(original), precision, independent_rows=True), feed(3, length)
    assert "MultiHeadAttention" not in operators(proto.graph)
    batch["x"][2] *= 50
    real = (length + 1) // 2 if options else length
    batch["attention_mask"][0, real:] = 0
    together = run(proto, batch, optimized=True)["y"][0, :real]
    assert sqnr([run(original, batch)["y"][0, :real]], [together]) > 22
    alone = run(proto, {name: array[:1, :real] for name, array in batch.items()}, optimized=True)["y"][0]
    assert sqnr([alone], [together]) > 60


def test_no_pair_of_products_can_saturate_sixteen_bits(calibrated):
    """With every channel far past its range, all values are equal, and so is any mean of them."""
    model, scales = calibrated(attention())
    tiny = {0: dataclasses.replace(scales[0], steps=tuple(steps * 1e-6 for steps in scales[0].steps))}
    tiny[0].centres[2][:] = 0
    same = {"x": floats(1, 1, 32).repeat(64, axis=1)}
    proto = lowered(model, tiny)
    one, many = run(proto, {"x": same["x"][:, :1]})["y"], run(proto, same)["y"]
    np.testing.assert_allclose(many, one.repeat(64, axis=1), rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "length"),
    [({}, 100), ({"size": 32}, 200), ({"scores": "biased = Add(scaled, @shift(1,2,1,200))"}, 200)],
    ids=["short", "narrow heads", "a bias"],
)
def test_it_is_not_offered_where_it_would_be_slower_or_wrong(calibrated, options, length):
    assert calibrated(attention(**options), length)[1] == {}


def is_in_pieces(proto):
    return all(node.op_type != "MatMulIntegerToFloat" for node in proto.graph.node)


def test_tensors_and_small_models_for_short_texts_do_not_run_in_micro_batches():
    dense, packed = (rewritten(attention(**options)).model for options in ({}, MASKED))
    assert is_in_pieces(lowered(dense, {}, INT8, independent_rows=True))
    assert not is_in_pieces(lowered(dense, {}, INT8))
    assert not is_in_pieces(lowered(packed, {}, INT8, independent_rows=True))


@pytest.mark.parametrize(("kernel", "in_micro_batches"), [(1, True), (9, False)])
def test_a_model_with_many_convolution_weights_stays_whole(kernel, in_micro_batches):
    last = f"""t = Transpose<perm=[0,2,1]>(out)  c = Conv<auto_pad="SAME_UPPER">(t, @wc(32,32,{kernel}))
        y = Transpose<perm=[0,2,1]>(c)"""
    assert (
        is_in_pieces(lowered(rewritten(attention(last=last)).model, {}, INT8, independent_rows=True))
        == in_micro_batches
    )


@pytest.mark.parametrize("rows", [1, 2, 17, 64])
def test_a_large_model_for_short_texts_runs_in_pieces_and_answers_alike(monkeypatch, rows):
    model, batch = rewritten(attention(**MASKED)).model, feed(rows, 40)
    whole = lowered(model, {}, INT8, independent_rows=True)
    monkeypatch.setattr("onnxpress.rewrites.lowering.micro_batches._MANY_WEIGHTS", 1000)
    pieces = lowered(model, {}, INT8, independent_rows=True)
    assert is_in_pieces(pieces)
    batch["attention_mask"] *= np.arange(40) <= np.random.default_rng(0).integers(40, size=(rows, 1))
    np.testing.assert_allclose(run(pieces, batch)["y"], run(whole, batch)["y"], atol=1e-5)


def test_long_texts_get_it_from_build_and_the_plan_replays(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.05, **sizes))
    model.eval().save_pretrained(tmp_path / "m")
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained(tmp_path / "m")
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list("abcdefghij"), 480)) for _ in range(60)]
    result = onnxpress.build(tmp_path / "m", tmp_path / "a", data=texts)
    assert result.passed
    assert "2 of 2 attention layers with long inputs are in int8." in result.files[0].notes

    mixed = [texts[0], "the good film", texts[1][:300]]
    with torch.no_grad():
        expected = [
            model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy() for text in mixed
        ]
    found = [np.array(prediction.vector) for prediction in onnxpress.load(tmp_path / "a")(mixed)]
    assert sqnr([v / np.linalg.norm(v) for v in expected], [v / np.linalg.norm(v) for v in found]) > 30
    again = onnxpress.build(tmp_path / "m", tmp_path / "b", data=texts, plan=tmp_path / "a")
    assert next(check for check in again.files[0].checks if "same bytes" in check.name).passed
