"""ONNX Runtime can take its process down. A real SIGSEGV stands in for whichever of its faults does that next."""

import os
import signal
import sys

import numpy as np
import pytest
from tiny_models import feeds, random_chain

import onnxpress
from onnxpress.runtime.sandbox import CrashError, Sandbox
from onnxpress.runtime.workers import Worker, WorkerDiedError, in_own_process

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


class OnArrival:
    """An argument that makes a worker call a function as it reads the request."""

    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


@pytest.mark.parametrize(
    ("ending", "crash"),
    [
        (OnArrival(os._exit, 3), "exit status 3"),
        (OnArrival(os._exit, 0), "exit status 0"),
        (OnArrival(int, "not a number"), "exit status 1"),
        (OnArrival(signal.raise_signal, signal.SIGTERM), "SIGTERM"),
        pytest.param(
            OnArrival(signal.raise_signal, 40),
            "signal 40",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has signals without a name"),
        ),
        (OnArrival(signal.raise_signal, 9), ""),
        (OnArrival(bytearray, 2**62), ""),
    ],
)
def test_a_workers_death_is_put_down_to_memory_only_if_it_was_killed_or_ran_out(ending, crash):
    with in_own_process(dict) as worker, pytest.raises(WorkerDiedError) as death:
        worker.ask("get", ending)
    assert death.value.crash == crash


def test_an_engine_that_exits_is_a_crash_and_its_file_runs_again(tmp_path):
    with Sandbox() as sandbox:
        run = sandbox.open(random_chain(tmp_path / "m.onnx"))
        with pytest.raises(CrashError, match=r"crashed \(exit status 3\) as it ran m.onnx"):
            run({"x": OnArrival(os._exit, 3)})
        assert run(DATA[0])


@pytest.mark.parametrize("step", ["open", "run"])
def test_a_crash_of_a_streamed_original_leaves_the_bundle_unchecked(tmp_path, crash_at, step, monkeypatch):
    monkeypatch.setattr("onnxpress.pipeline.building.options.held_bytes", lambda memory: 0)
    crash_at(step, "m.onnx")
    result = onnxpress.build(random_chain(tmp_path / "m.onnx"), tmp_path / "out", data=DATA)
    assert result.passed is None and (tmp_path / "out" / result.files[0].path).is_file()
    assert "crashed (SIGSEGV)" in result.files[0].checks[0].note


def test_bench_names_a_crash(tmp_path, monkeypatch):
    ask = Worker.ask
    monkeypatch.setattr(Worker, "ask", lambda self, method, *arguments: ask(self, method, OnArrival(os._exit, 3)))
    with pytest.raises(onnxpress.OnnxpressError, match=r"crashed \(exit status 3\)"):
        onnxpress.bench(random_chain(tmp_path / "m.onnx"))
