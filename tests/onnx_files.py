"""Small ONNX files for tests: write them, quantize them, run them and compare the answers."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
from hypothesis import settings
from onnx import numpy_helper

import onnxpress

PRECISIONS = ("int8", "int8-weights", "int4", "int4-fp16", "fp16")
TARGETS = ("cpu", "portable")
LEAST_DB = {"int8": 28, "int8-weights": 30, "int4": 14, "int4-fp16": 14, "fp16": 50}

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def noise(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def parse(text, opset=17, ir_version=8, domains=(), **weights):
    """A model from ONNX's text form, with `weights` as its initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def product(weight, **options):
    depth, width = weight.shape
    return parse(f"net (float[N,{depth}] x) => (float[N,{width}] y) {{ y = MatMul(x, w) }}", w=weight, **options)


def save(model, path, data=None):
    """Write `model`, with its tensors in the file called `data` if that is given. `model` stays as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=data is not None, location=data, convert_attribute=True)
    return path


def quantized(model, folder, precision="int8", **options):
    """The result of quantizing `model`, which is left in `folder` as source.onnx."""
    source = save(model, folder / "source.onnx")
    return onnxpress.quantize(source, folder / "out" / "small.onnx", precision=precision, **options)


def session(model, optimize=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(model, **feed):
    return session(model).run(None, feed)


def db(expected, actual):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    return 10 * np.log10(((expected**2).sum() + 1e-200) / (((expected - actual) ** 2).sum() + 1e-220))


def worst_db(model, result, **feed):
    """How close the quantized file's worst output is to `model`'s. NaN if either holds NaN."""
    return np.min([db(*pair) for pair in zip(run(model, **feed), run(result.files[0], **feed), strict=True)])


def initializers(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def reports(result):
    return {report.name: report for report in result.weights}


def snapshot(folder):
    """Every file under `folder`, hidden ones included, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
