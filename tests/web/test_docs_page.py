"""The service's /docs page, in a browser."""

import pytest
from released_bundles import KEPT

import onnxpress

pytestmark = pytest.mark.usefixtures("browser_at_hand")


def test_the_page_makes_a_prediction_with_no_outside_request(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with onnxpress.serve(KEPT / "format-2/classifier", port=0) as server:
        page.goto(f"{server.url}docs")
        route = page.locator("section[id='/predict']")
        route.get_by_role("button", name="Send").click()
        route.locator("pre", has_text='"predictions"').wait_for()
        assert route.locator("pre").inner_text().startswith("200")
        assert all(address.startswith(server.url) for address in asked)
