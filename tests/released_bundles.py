"""The bundles of each released format, and the answers that they gave. It needs only the light install."""

import contextlib
import dataclasses
import json
from pathlib import Path

import pytest

import onnxpress
from onnxpress.runtime.manifest import MANIFEST

KEPT = Path(__file__).parent / "promises/bundles"
each_bundle = pytest.mark.parametrize(
    "kept", [path.parent for path in sorted(KEPT.glob(f"*/*/{MANIFEST}"))], ids=lambda path: "/".join(path.parts[-2:])
)


def assert_same(actual, expected, tolerance=0.02):
    """Another processor rounds a little differently, and a later version may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same(actual[key], value, tolerance)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert actual == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)


def assert_answers_as_it_did(kept):
    record = json.loads(kept.with_suffix(".json").read_bytes())
    if kept.name == "transcriber" and kept.parent.name == "format-2":  # it was cut then too, and did not say so
        record["predictions"][0] |= {"truncated": True, "finish_reason": "length"}
    with contextlib.chdir(kept.parent):
        predictions = [dataclasses.asdict(item) for item in onnxpress.run(kept, **record["call"])]
    assert_same(json.loads(json.dumps(predictions)), record["predictions"])  # as the record was written
