"""The order of tuning's candidates, and plans that another version of onnxpress saved."""

import json

import pytest
from tiny_models import save_bert, save_vit

import onnxpress
from onnxpress.runtime.manifest import MANIFEST


def manifest_of(bundle):
    return json.loads((bundle / MANIFEST).read_bytes())


def test_a_budget_that_cannot_be_met_ends_at_the_precision_fallback(tmp_path):
    result = onnxpress.build(save_bert(tmp_path / "m"), tmp_path / "out", samples=16, min_agreement=1)
    assert not result.passed
    assert list(manifest_of(result.bundle)["plans"]["int8"]["recipe"])[-1] == "raised"


def test_an_older_plans_decisions_replay_though_its_samples_were_split_differently(tmp_path):
    first = onnxpress.build(save_vit(tmp_path / "m"), tmp_path / "first", samples=16, search_seconds=7).bundle
    assert "--search-seconds 7" in (first / "report.html").read_text()
    manifest = manifest_of(first)
    manifest["plans"]["int8"] |= {"samples": "others", "recipe": {"calibrated": True}}
    (first / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(onnxpress.OnnxpressError, match="other samples"):
        onnxpress.build(tmp_path / "m", tmp_path / "second", plan=first)

    manifest["libraries"]["onnxpress"] = "0.1.0"
    (first / MANIFEST).write_text(json.dumps(manifest))
    second = onnxpress.build(tmp_path / "m", tmp_path / "second", plan=first)
    assert second.passed
    assert manifest_of(second.bundle)["plans"]["int8"]["recipe"] == {"calibrated": True}
