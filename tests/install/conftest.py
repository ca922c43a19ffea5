import tomllib

import pytest


@pytest.fixture(autouse=True, scope="session")
def _thrifty_builds():
    """Stands in for the usual one, which imports torch: nothing here builds a model."""


@pytest.fixture(scope="session")
def project(pytestconfig):
    return tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text(encoding="utf-8"))["project"]
