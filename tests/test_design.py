"""Properties of the source that keep each piece of knowledge in one place."""

import dataclasses
import graphlib
import inspect

import grimp
import typer.main

import onnxpress
from onnxpress.answer_kinds import KINDS
from onnxpress.call import OPTIONS
from onnxpress.cli.commands import app
from onnxpress.results import Prediction
from onnxpress.runtime.model import Model
from onnxpress.service.predicting import PredictRequest


def test_no_modules_import_each_other_even_for_their_types():
    graph = grimp.build_graph("onnxpress", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules  # a cycle raises


def test_every_field_of_a_prediction_has_a_kind():
    assert set(KINDS) == {field.name for field in dataclasses.fields(Prediction)}


def test_every_option_of_a_call_reaches_every_interface():
    flags = {flag.name for flag in typer.main.get_command(app).commands["run"].params}
    assert set(OPTIONS) - flags == {"on_text"}
    assert set(OPTIONS) - set(PredictRequest.model_fields) == {"on_text", "batch_size"}
    for function in (onnxpress.run, Model.__call__):
        assert set(OPTIONS) <= set(inspect.signature(function).parameters)
        assert all(f"{name}: {option.help}" in function.__doc__ for name, option in OPTIONS.items())
