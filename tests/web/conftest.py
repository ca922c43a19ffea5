import importlib.util
import os

import pytest

from onnxpress import OnnxpressError
from onnxpress.web.chromium import find_chromium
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
