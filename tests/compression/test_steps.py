"""The list of steps has room for one that changes the graph before it is packed."""

import dataclasses

import numpy as np
import onnx
from rewrite_kit import RAGGED, encoder, run

import onnxpress
from onnxpress.compression import steps
from onnxpress.graph.edit import kind


class WithoutTanh(steps.Step):
    key = "without_tanh"

    def apply(self, candidate, choice):
        graph = candidate.model.graph.clone()
        assert not any(kind(node) == "NonZero" for node in graph.graph), "it is packed already"
        next(node for node in graph.graph if kind(node) == "Tanh").op_type = "Identity"
        return candidate.after(self.key, choice, dataclasses.replace(candidate.model, graph=graph))

    def choose(self, candidate):
        return self.apply(candidate, True)


def test_a_lossy_step_is_packed_afterwards_and_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "STEPS", (WithoutTanh, *steps.STEPS))
    onnx.save(encoder("float[B,S,8] h", ""), tmp_path / "m.onnx")
    onnxpress.build(tmp_path / "m.onnx", tmp_path / "a", precision="fp32", drop_padding=True)
    again = onnxpress.build(tmp_path / "m.onnx", tmp_path / "b", plan=tmp_path / "a")
    assert next(check for check in again.files[0].checks if "same bytes" in check.name).passed
    expected = run(encoder("float[B,S,8] h", "", between="h1b = Identity(h1a)"), RAGGED)["h"]
    actual = run(onnx.load(tmp_path / "b/onnx/model.onnx"), RAGGED)["h"]
    np.testing.assert_allclose(actual, expected * RAGGED["attention_mask"][..., None], atol=1e-3)
