import contextlib
import importlib.util
import os

import pytest
from demo_visits import built
from tiny_models import save_bert

from onnxpress import OnnxpressError
from onnxpress.web.chromium import find_chromium
from onnxpress.web.harness import open_harness
from onnxpress.web.runtime import cached_runtime


@pytest.fixture(scope="session")
def browser_at_hand():
    """Skips the test where there is no browser. With ONNXPRESS_REQUIRE_BROWSER set, as in CI, it fails instead."""
    try:
        if importlib.util.find_spec("playwright") is None:
            raise OnnxpressError("Playwright is not installed.")
        find_chromium()
        cached_runtime()
    except OnnxpressError as error:
        (pytest.fail if os.environ.get("ONNXPRESS_REQUIRE_BROWSER") else pytest.skip)(f"Needs a browser: {error}")


@pytest.fixture(scope="module")
def harness():
    with open_harness() as opened:
        yield opened


@pytest.fixture
def page(harness):
    with contextlib.closing(harness.open("tokens.js").page) as opened:
        opened.set_default_timeout(90_000)
        yield opened


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker") / "model"
    return built(save_bert(folder, "BertForSequenceClassification", num_labels=1), task="text-ranking")
