"""Static int8 for convolutional networks: when it applies, what the runtime makes of it, and how close it is."""

import collections
import dataclasses

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx_files import db, initializers, noise, run, save, session
from rewrite_kit import graph, loaded
from tiny_models import save_image_processor

import onnxpress
from onnxpress.compression.convolutions import sample_patches, static_candidates
from onnxpress.compression.ranges import Extremes, RangeFinder
from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.layers import convolution_at
from onnxpress.precisions import INT8
from onnxpress.quantization.qdq import kernel_matrix
from onnxpress.quantization.settings import Settings
from onnxpress.targets import CPU

STATIC = "int8-static"
STEM = "s = Conv<pads=[1,1,1,1]>(x, @stem(16,3,3,3), @b0(16))  h = Relu(s)\n"
LAST = "\ny = Conv(t, @last(64,16,1,1))"
RESIDUAL = """
    a = Conv<pads=[1,1,1,1]>(h, @middle(16,16,3,3), @b1(16))  r = Relu(a)  c = Conv(r, @third(16,16,1,1))
    sum = Add(c, h)  t = Relu(sum)
"""
X = noise(4, 3, 8, 8, seed=1)


def network(body, outputs="", **weights):
    model = graph("float[B,3,8,8] x", "float[B,?,?,?] y" + outputs, body)
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            changed = weights[tensor.name](onnx.numpy_helper.to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return model


def samples(count=48, shape=(3, 8, 8)):
    return [{"x": row[None]} for row in noise(count, *shape)]


def built(model, folder, name="out", **options):
    """Without a budget, unless one is given, so that no search can hide a fault."""
    options = {"data": samples(), "min_agreement": 0, **options}
    result = onnxpress.build(save(model, folder / "m/model.onnx"), folder / name, **options)
    return result.files[0], folder / name / result.files[0].path


def stored(report):
    return {weight.name: weight.stored_as for weight in report.weights}


def kernels(path):
    """The operators that ONNX Runtime runs, after its fusions."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.parent.parent.parent / "fused.onnx"), 4
    ort.InferenceSession(str(path), options)
    return collections.Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def closeness(model, path):
    return min(db(*pair) for pair in zip(run(model, x=X), run(path, x=X), strict=True))


@pytest.mark.parametrize(
    "middle",
    [
        pytest.param(RESIDUAL, id="residual"),
        pytest.param("d = Conv<group=16>(h, @depthwise(16,1,3,3))  t = Clip(d, $0.0, $6.0)", id="relu6"),
        pytest.param("p = MaxPool<kernel_shape=[2,2]>(h)  t = AveragePool<kernel_shape=[2,2]>(p)", id="pools"),
        pytest.param(
            "p = ReduceMean(h, $[-1,-2])  e = Conv(p, @se(16,16,1,1))  g = Sigmoid(e)  t = Mul(h, g)", id="gate"
        ),
        pytest.param(
            "a, b = Split<axis=1, num_outputs=2>(h)  c = Conv(a, @w(8,8,1,1))  l = LeakyRelu(c)"
            "  j = Concat<axis=1>(l, b)  t = Resize(j, , $[1.0,1.0,2.0,2.0])",
            id="split and joined",
        ),
    ],
)
def test_the_whole_trunk_runs_in_integers(tmp_path, middle):
    model = network(STEM + middle + LAST, se=lambda w: w / 8)
    report, path = built(model, tmp_path, target="portable")
    onnx.checker.check_model(path, full_check=True)
    assert report.passed and closeness(model, path) > 22
    assert all(weight.db > 20 for weight in report.weights)
    fused = kernels(path)
    assert fused["QLinearConv"] == sum(node.op_type == "Conv" for node in model.graph.node)
    assert (fused["QuantizeLinear"], fused["DequantizeLinear"], fused["Cast"], fused["Relu"]) == (1, 0, 1, 0)


def test_values_that_leave_the_trunk_are_still_right(tmp_path):
    middle = RESIDUAL.replace("t = Relu(sum)", "u = HardSwish(sum)  lengths = Shape(r)  t = Expand(u, lengths)")
    model = network(STEM + middle + LAST, ", float[B,16,8,8] h, float[B,16,8,8] a")
    report, path = built(model, tmp_path)
    assert set(stored(report).values()) == {STATIC}
    assert [output.name for output in session(path).get_outputs()] == ["y", "h", "a"]
    assert closeness(model, path) > 24


def test_ceilings_that_a_range_cannot_stand_for_stay(tmp_path):
    model = network(STEM + "t = Min(h, @tops(16,1,1))" + LAST, tops=lambda tops: np.abs(tops) * 4 + 0.1)
    assert closeness(model, built(model, tmp_path)[1]) > 28


@pytest.mark.parametrize(
    ("inputs", "kernel", "attributes"),
    [
        (8, (16, 8, 3, 3), ""),
        (3, (16, 3, 3, 3), ""),
        (7, (5, 7, 1, 1), ""),
        (6, (8, 3, 3, 2), "<group=2>"),
        (4, (8, 1, 3, 3), "<group=4>"),
        (16, (16, 1, 3, 3), "<group=16>"),
        (5, (5, 1, 5, 5), "<group=5>"),
        (5, (16, 5, 3), "<dilations=[2]>"),
        (3, (4, 3, 2, 3, 2), ""),
    ],
)
def test_no_kernel_saturates(tmp_path, inputs, kernel, attributes):
    """With the largest codes everywhere, the integer kernel must give what the same file gives in float."""
    shape = (inputs, *[6] * (len(kernel) - 2))
    ports = f"float[B,{','.join(map(str, shape))}] x", f"float[B{',?' * len(shape)}] y"
    model = graph(*ports, f"y = Conv{attributes}(x, @w({','.join(map(str, kernel))}))")
    uneven = np.random.default_rng(0).choice([1, 0.02], kernel).astype(np.float32)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(uneven, "w"))
    data = [{"x": 1 - np.abs(feed["x"]) / 20} for feed in samples(16, shape)]
    _, path = built(model, tmp_path, data=data)
    assert kernels(path)["QLinearConv"] == 1
    assert db(session(path, optimize=False).run(None, data[0])[0], run(path, **data[0])[0]) > 50
    # That shows nothing on a processor with VNNI, but this does.
    codes = initializers(path)["w.codes"].astype(int)
    rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1)
    is_depthwise = kernel[:2] == (inputs, 1)
    assert (np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() <= 128) != is_depthwise


@pytest.mark.parametrize("clamp", ["Relu(s)", "Clip(s, $0.0, $6.0)"])
def test_quiet_channels_are_not_lost(tmp_path, clamp):
    levels = np.geomspace(1, 0.01, 16)[:, None, None, None]
    body = f"s = Conv(x, @stem(16,3,3,3))  h = {clamp}  t = Conv<group=16>(h, @depthwise(16,1,3,3))" + LAST
    model = network(body, stem=lambda w: w * levels, depthwise=lambda w: w / levels)
    report, path = built(model, tmp_path)
    assert set(stored(report).values()) == {STATIC} and not kernels(path)["Min"]
    assert closeness(model, path) > 24


@pytest.mark.parametrize(
    "activation",
    [
        "t = HardSwish(s)",
        "g = Sigmoid(s)  t = Mul(s, g)",
        "g = HardSigmoid(s)  t = Mul(g, s)",
        "g = Sigmoid(s)  t = Add(s, g)",
        "g = HardSwish(s)  t = Sub(g, s)",
    ],
)
def test_far_negatives_get_codes_only_if_the_activation_minds_them(tmp_path, activation):
    body = f"s = Conv(x, @stem(16,3,3,3), @b0(16))  {activation}" + LAST
    model = network(body, b0=lambda b: b - 1000 * (np.arange(16) == 0))
    assert closeness(model, built(model, tmp_path)[1]) > 25


def test_a_dead_channel_keeps_its_bias(tmp_path):
    levels = np.array([0, 1e-35, 1e-9, 1e-6, *[1] * 12])[:, None, None, None]
    model = network(STEM + "t = Identity(h)" + LAST, stem=lambda w: w * levels, b0=lambda b: np.abs(b) + 5)
    assert closeness(model, built(model, tmp_path)[1]) > 30


def fragile():
    """`third` gets each channel twice but for a hair, with huge weights that cancel."""

    def twins(weights):
        return np.concatenate([weights[:8], weights[:8] * 1.01])

    def cancelling(weights):
        return weights + np.concatenate([weights[:, :8], -weights[:, :8]], axis=1) * 100

    return network(STEM + RESIDUAL + LAST.replace("64", "256"), middle=twins, b1=twins, third=cancelling)


def test_the_search_takes_layers_out_of_the_trunk_and_the_plan_replays(tmp_path):
    report, path = built(fragile(), tmp_path, min_agreement=0.995)
    assert report.passed and stored(report)["third"] != STATIC == stored(report)["stem"]
    # The runtime must not quantize a raised layer for itself.
    assert kernels(path)["QLinearConv"] == list(stored(report).values()).count(STATIC)
    again, copy = built(fragile(), tmp_path, "again", plan=tmp_path / "out", min_agreement=0.995)
    assert again.passed and copy.read_bytes() == path.read_bytes()
    with pytest.raises(onnxpress.OnnxpressError, match="other samples"):
        built(fragile(), tmp_path, "other", plan=tmp_path / "out", data=samples(20))


def test_with_no_room_for_float_the_weights_stay_in_eight_bits(tmp_path):
    body = "s = Conv(x, @stem(128,3,3,3))  h = Relu(s)  y = Conv(h, @last(128,128,1,1))"
    data = [{"x": feed["x"] * np.float32(3 ** (index % 5)) + 500} for index, feed in enumerate(samples())]
    model = network(body, stem=lambda w: w - w.mean((1, 2, 3), keepdims=True))
    report, _ = built(model, tmp_path, data=data, min_agreement=0.9999)
    assert stored(report)["last"] != "fp32" and stored(report)["stem"] != STATIC


def test_an_excluded_layer_stays_in_float(tmp_path):
    model = network(STEM + RESIDUAL + LAST)
    report, path = built(model, tmp_path, exclude="middle")
    assert stored(report) == {"stem": STATIC, "middle": "fp32", "third": STATIC, "last": STATIC}
    assert kernels(path)["QLinearConv"] == 3


@pytest.mark.parametrize("options", [{"data": None}, {"calibration": False}, {"data": samples(3)}], ids=str)
def test_without_real_inputs_only_the_weights_are_quantized(tmp_path, options):
    report, _ = built(network(STEM + RESIDUAL + LAST), tmp_path, **options)
    assert stored(report)["middle"] == "int8-weights" and STATIC not in stored(report).values()
    assert any("--data" in note for note in report.notes)


def test_infinite_values_are_reported(tmp_path):
    model = network(STEM + "t = Log(h)  c = Conv(t, @last(64,16,1,1))  nan = IsNaN(c)  y = Where(nan, $1.0, $2.0)")
    report, _ = built(model, tmp_path)
    assert STATIC not in stored(report).values()
    assert any("infinite" in note for note in report.notes)


def test_it_is_for_int8_on_processors_only():
    model = loaded(network(STEM + RESIDUAL + LAST))
    fill_dtypes(model)
    assert len(static_candidates(model, Settings(INT8, CPU))) == 4
    assert not static_candidates(model, Settings(INT8, dataclasses.replace(CPU, on_gpu=True)))
    assert not static_candidates(model, Settings(dataclasses.replace(INT8, scheme="int8-weights"), CPU))


@pytest.mark.parametrize(
    "attributes",
    [
        "pads=[2,0,1,1], strides=[2,1]",
        "dilations=[2,3]",
        'auto_pad="SAME_UPPER"',
        'auto_pad="SAME_LOWER", strides=[3,3]',
    ],
)
def test_patches_times_the_kernel_are_the_convolution(attributes):
    model = network(f"y = Conv<{attributes}>(x, @w(1,3,3,2))")
    (expected,), convolution = run(model, x=X), convolution_at(loaded(model).graph[0])
    patches = sample_patches(convolution, X, expected.shape[2:], np.random.default_rng(0))
    np.testing.assert_allclose(np.sort(patches @ kernel_matrix(convolution), None), np.sort(expected, None), atol=1e-5)


def test_one_far_value_does_not_set_the_range():
    values = np.abs(noise(4, 10**6))
    values[0, 0] = 20
    finder = RangeFinder(Extremes.of(values, 0, None))
    finder.add(values)
    assert finder.result().zero_point == 0 and 5 < finder.result().scale * 255 < 19


ARCHITECTURES = {
    "ResNet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]},
    "MobileNetV2": {"depth_multiplier": 0.25, "image_size": 32, "initializer_range": 0.2},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [48, 96], "depths": [2, 2], "image_size": 32},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_random_architectures(tmp_path, name):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**ARCHITECTURES[name])
    getattr(transformers, f"{name}ForImageClassification")(config).save_pretrained(tmp_path / "model")
    save_image_processor(tmp_path / "model")
    result = onnxpress.build(tmp_path / "model", tmp_path / "out", min_agreement=0)
    assert result.passed
    fused = kernels(tmp_path / "out" / result.files[0].path)
    if name == "ConvNext":  # its work is in products
        assert not fused["QLinearConv"] and fused["MatMulIntegerToFloat"] == 8
    else:
        assert fused["QLinearConv"] > 10 and fused["Transpose"] <= 3
        assert not {"Conv", "FusedConv", "Pad", "Min", "Clip", "BatchNormalization"} & set(fused)
