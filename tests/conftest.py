import contextlib
import functools
import os

import pytest

# Test processes run side by side, so each keeps to one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True, scope="session")
def _thrifty_builds():
    """No test reads a build's times, so they get the fewest rounds; and a session gets one thread unless asked.

    torch would also make its table of operators anew for each export, which takes longer than a tiny model does.
    """
    from kept_worker import KeptWorker
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    from onnxpress.evaluation import evaluator
    from onnxpress.runtime import sandbox, session

    checked, open_file = session._checked_threads, sandbox.Sandbox.open

    def open_on_one_thread(self, path, providers=(), threads=None, is_fused=False):
        return open_file(self, path, providers, checked(threads or self._threads) or 1, is_fused)

    with pytest.MonkeyPatch.context() as patch, contextlib.closing(KeptWorker()) as worker:
        patch.setattr(sandbox, "in_own_process", worker.lend)
        patch.setattr(sandbox.Sandbox, "open", open_on_one_thread)  # no patch reaches the sandbox's own process
        patch.setattr(evaluator, "_TIMING_SECONDS", 0)
        patch.setattr(session, "_checked_threads", lambda threads: checked(threads) or 1)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield
