"""Without the user's data, a convolutional network must hold on dark photographs too."""

import json

import numpy as np
import onnx
from onnx_files import db, run, save
from rewrite_kit import graph
from tiny_models import save_image_processor

import onnxpress
from onnxpress.compression import darkness
from onnxpress.data.built_in import built_in_samples
from onnxpress.runtime.sample import Kind

EVENING_OUT = "n = InstanceNormalization<epsilon=1e-9>(second, @gain(16), @shift(16))  h0 = Relu(n)\n"


def edge_finder(folder):
    """Like a trained network, it looks for edges first, and a dark picture's are faint."""
    body = "s = Conv(pixel_values, @stem(16,3,3,3))  r = Relu(s)  second = Conv(r, @next(16,16,1,1))\n"
    body += EVENING_OUT
    body += "".join(f"c{i} = Conv(h{i}, @deep{i}(16,16,1,1))  h{i + 1} = Relu(c{i})\n" for i in range(10))
    body += "pooled = GlobalMaxPool(h10)  logits = Flatten(pooled)"
    model = graph("float[B,3,32,32] pixel_values", "float[B,16] logits", body)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if tensor.name == "stem":
            values = values - values.mean((2, 3), keepdims=True)
        elif tensor.name.startswith("deep"):
            values = values / 10 + np.eye(16, dtype=np.float32)[:, :, None, None]
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    path = save(model, folder / "model.onnx")
    save_image_processor(folder)
    (folder / "config.json").write_text(json.dumps({"id2label": {str(n): f"class {n}" for n in range(16)}}))
    return path


def built(model, output, **options):
    result = onnxpress.build(model, output, task="image-classification", min_agreement=0, **options)
    assert result.passed
    file = result.files[0]
    return output / file.path, [weight.name for weight in file.weights if weight.stored_as == "fp32"], file.notes


def in_the_dark(model, path):
    photos = [np.asarray(sample.image.rotate(90).resize((32, 32))) for sample in built_in_samples(Kind.IMAGE).samples]
    pixels = (np.stack(photos).transpose(0, 3, 1, 2) // 8 / 127.5 - 1).astype(np.float32)
    return db(run(model, pixel_values=pixels)[0], run(path, pixel_values=pixels)[0])


def test_the_first_layers_stay_in_float_for_the_dark_and_the_plan_replays(tmp_path, monkeypatch):
    model = edge_finder(tmp_path / "in")
    path, in_float, notes = built(model, tmp_path / "out")
    assert set(in_float) == {"stem", "next"} and any("on dark photographs" in note for note in notes)
    assert built(model, tmp_path / "again", plan=tmp_path / "out")[0].read_bytes() == path.read_bytes()

    monkeypatch.setattr(darkness, "_TOLERATED_DB", 100)
    in_integers, in_float, _ = built(model, tmp_path / "integers")
    assert not in_float and in_the_dark(model, path) > in_the_dark(model, in_integers) + 6


def test_no_speed_is_given_up_where_the_users_photographs_are_all_well_lit(tmp_path):
    data = [{"image": sample.image} for sample in built_in_samples(Kind.IMAGE).samples[:12]]
    assert not built(edge_finder(tmp_path / "in"), tmp_path / "out", data=data)[1]
