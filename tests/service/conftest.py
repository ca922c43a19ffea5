import contextlib

import pytest
from released_bundles import KEPT

import onnxpress


@pytest.fixture(scope="module")
def served():
    """The address of a released bundle's server, which is started when it is first asked for."""
    servers = {}

    def address(name):
        if name not in servers:
            servers[name] = stack.enter_context(onnxpress.serve(KEPT / "format-2" / name, port=0))
        return servers[name].url

    with contextlib.ExitStack() as stack:
        yield address
