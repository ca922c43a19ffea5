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
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    from onnxpress.evaluation import evaluator
    from onnxpress.runtime import session

    checked = session._checked_threads
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "_TIMING_SECONDS", 0)
        patch.setattr(session, "_checked_threads", lambda threads: checked(threads) or 1)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield
