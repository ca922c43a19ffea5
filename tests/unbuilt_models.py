"""Our processing around a PyTorch model, and edits to a checkpoint's settings."""

import json

import pytest

from onnxpress.call import Call
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions

TEXT, CLASSIFIER = "the good film , the bad film", "BertForSequenceClassification"


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def unbuilt(folder, **options):
    """Our processor around the PyTorch model, which spares the time of a build."""
    source = open_source(SourceOptions(str(folder), **options))
    return lambda inputs, **call: source.processor(source.run, inputs, Call(**call))


def assert_classifies_alike(model, pipeline, text=TEXT):
    expected = {row["label"]: row["score"] for row in pipeline(text, top_k=None, truncation=True)}
    assert {label.label: label.score for label in model(text)[0].labels} == pytest.approx(expected, abs=1e-5)
