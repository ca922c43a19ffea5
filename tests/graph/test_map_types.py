"""Models whose inputs or outputs are not tensors, as scikit-learn's are."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_files import PRECISIONS, db, noise, parse, quantized, run, save

import onnxpress

MODEL = """net (map(int64, float) row) => (seq(map(string, float)) y, seq(float[1,64]) parts) {
    x = ai.onnx.ml.DictVectorizer<int64_vocabulary=%s>(row)
    h = MatMul(x, w) p = Softmax(h) parts = SequenceConstruct(h, p)
    y = ai.onnx.ml.ZipMap<classlabels_strings=%s>(p) }"""
NUMBERS = list(range(64))
ROW = dict(enumerate(noise(64).tolist()))


def classifier(opset=17):
    text = MODEL % (NUMBERS, str([str(number) for number in NUMBERS]).replace("'", '"'))
    return parse(text, opset, domains=["ai.onnx.ml"], w=noise(64, 64, scale=0.1))


def scores(model, **feed):
    return np.array([*run(model, **feed)[0][0].values()])


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_maps_keep_their_types_and_values(tmp_path, precision, opset):
    model = classifier(opset)
    result = quantized(model, tmp_path, precision)
    written = onnx.load(result.files[0]).graph
    assert [*written.input, *written.output] == [*model.graph.input, *model.graph.output]
    assert result.size < 0.7 * result.original_size
    assert db(scores(model, row=ROW), scores(result.files[0], row=ROW)) > 18


def test_inspect_spells_them_as_onnx_runtime_does(tmp_path):
    result = onnxpress.inspect(save(classifier(), tmp_path / "model.onnx"))
    assert [port.dtype for port in (*result.inputs, *result.outputs)] == [
        "map(int64,tensor(float))",
        "seq(map(string,tensor(float)))",
        "seq(tensor(float))",
    ]


def test_optimize_takes_a_zipmap(tmp_path):
    model, x = classifier(), noise(1, 64)
    del model.graph.node[0]
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 64]))
    source = save(model, tmp_path / "in" / "model.onnx")
    assert onnxpress.optimize(source, tmp_path / "plain.onnx").passed
    assert db(scores(model, x=x), scores(tmp_path / "plain.onnx", x=x)) > 100
