import pytest
from tiny_models import save_bert

import onnxpress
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


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    model = save_bert(folder / "model", "BertForSequenceClassification")
    return onnxpress.build(model, folder / "out", precision="int8", samples=32, min_agreement=0.5)
