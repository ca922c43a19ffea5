import pytest

from onnxpress.runtime.fused.kernels.compiler import UnavailableError, runnable


def _runnable():
    try:
        return runnable()
    except UnavailableError:
        return ()


@pytest.fixture(autouse=True, scope="module")
def _kernels_at_hand():
    if not _runnable():
        pytest.skip("no kernel runs on this machine")


@pytest.fixture(scope="module", params=_runnable(), ids=lambda row: row.name)
def instructions(request):
    return request.param
