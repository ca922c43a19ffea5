import pytest

import onnxpress


@pytest.fixture
def built(tmp_path):
    """Builds an fp32 bundle, whose comparison with its library must have run and passed, and loads it."""

    def build(model, **options):
        result = onnxpress.build(model, tmp_path / "bundle", precision="fp32", samples=4, **options)
        assert result.library_checks, result.library
        assert [check for check in result.library_checks if not check.passed] == []
        assert result.passed
        return onnxpress.load(tmp_path / "bundle")

    return build
