"""ONNX Runtime can take its process down. A real SIGSEGV stands in for whichever of its faults does that next."""

import signal
import sys

import numpy as np
import pytest
from tiny_models import feeds, random_chain

import onnxpress
from onnxpress.runtime.workers import Worker

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGSEGV")
DATA = feeds(np.random.default_rng(0).standard_normal((16, 64)))


@pytest.fixture
def crash_at(monkeypatch):
    def arm(step, file_name):
        ask = Worker.ask

        def crashing(self, method, *arguments):
            if method == step and arguments[1][0].name == file_name:
                self._process.send_signal(signal.SIGSEGV)
            return ask(self, method, *arguments)

        monkeypatch.setattr(Worker, "ask", crashing)

    return arm


@pytest.mark.parametrize(("step", "said"), [("open", "loaded"), ("run", "ran")])
def test_a_crash_fails_that_file_and_the_build_goes_on(tmp_path, crash_at, step, said):
    crash_at(step, "model_fp16.onnx")
    result = onnxpress.build(random_chain(tmp_path / "m.onnx"), tmp_path / "out", precision="fp16,int8", data=DATA)
    assert [file.passed for file in result.files] == [False, True]
    assert result.files[0].checks[0].note == f"ONNX Runtime crashed (SIGSEGV) as it {said} model_fp16.onnx."


def test_a_crash_fails_verify_and_optimize(tmp_path, crash_at):
    source = random_chain(tmp_path / "m.onnx")
    onnxpress.build(source, tmp_path / "out", data=DATA)
    crash_at("run", "model_quantized.onnx")
    results = [
        onnxpress.verify(tmp_path / "out"),
        onnxpress.verify(source, tmp_path / "out", data=DATA),
        onnxpress.optimize(source, tmp_path / "model_quantized.onnx"),
    ]
    for result in results:
        assert result.passed is False
        assert any("crashed (SIGSEGV)" in check.note for check in result.checks)
