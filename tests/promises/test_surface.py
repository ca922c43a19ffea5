"""What programs may rely on. surface.txt holds one promise a line, and no line is ever taken out or changed."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import typer.main
from tiny_models import command, random_chain, save_chain_data

import onnxpress
from onnxpress.cli.commands import app
from onnxpress.export.source import POOLINGS
from onnxpress.precisions import PRECISIONS
from onnxpress.quantization.settings import GRANULARITIES
from onnxpress.runtime.model import Model
from onnxpress.runtime.tasks import TASKS
from onnxpress.targets import TARGETS
from onnxpress.web.server import Server

PROMISED = (Path(__file__).parent / "surface.txt").read_text().splitlines()
BUNDLE = Path(__file__).parent / "bundles/format-1/classifier"
PROGRAM = typer.main.get_command(app)
COMMANDS = PROGRAM.commands
RESULTS = {name: kind for name, kind in vars(onnxpress.results).items() if dataclasses.is_dataclass(kind)}


def signature_lines(name, function):
    """A new argument without a default would break every call, so the required ones share a line."""
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    required = [("*" if p.kind is p.KEYWORD_ONLY else "") + p.name for p in parameters if p.default is p.empty]
    yield f"{name}({', '.join(required)}) -> {function.__annotations__['return']}"
    for place, item in enumerate(parameters):
        if item.default is not item.empty:
            default = item.default.__name__ if callable(item.default) else repr(item.default)
            yield f"{name}({'*' if item.kind is item.KEYWORD_ONLY else place}, {item.name}={default})"


def command_lines(name, parameters):
    yield " ".join(["$ onnxpress", name, *(item.opts[0] for item in parameters if item.required)])
    for item in parameters:
        takes = "" if getattr(item, "is_flag", False) else " VALUE..." if item.multiple or item.nargs < 0 else " VALUE"
        yield from (f"$ onnxpress {name} {flag}{takes}" for flag in (*item.opts, *item.secondary_opts))


def surface():
    for name in onnxpress.__all__:
        item = getattr(onnxpress, name)
        yield from [f"class {name}"] if isinstance(item, type) else signature_lines(name, item)
    for kind, methods in ((Model, ["__call__", "embed"]), (Server, ["wait", "close", "__enter__"])):
        for method in methods:
            yield from signature_lines(f"{kind.__name__}.{method}", getattr(kind, method))
    for name, kind in RESULTS.items():
        yield from (f"results.{name}.{field.name}: {field.type}" for field in dataclasses.fields(kind))
        yield from (f"results.{name}.{key}" for key, item in vars(kind).items() if isinstance(item, property))
    yield f"results.EXACT_DB = {onnxpress.results.EXACT_DB}"
    yield from (f"$ onnxpress {item.opts[0]}" for item in PROGRAM.params)
    for name, found in COMMANDS.items():
        yield from command_lines(name, found.params)
    yield from (f"precision {item.name} in {item.file_name}" for item in PRECISIONS)
    yield from (f"target {item.name}" for item in TARGETS)
    yield from dict.fromkeys(f"task {item.name}" for item in TASKS)
    yield from (f"pooling {name}" for name in POOLINGS)
    yield from (f"granularity {name}" for name in GRANULARITIES)


def test_nothing_that_was_promised_is_gone():
    assert sorted(set(PROMISED) - set(surface())) == []


def test_nothing_became_public_by_accident():
    assert sorted(set(surface()) - set(PROMISED)) == [], "add these to surface.txt if they are meant to last"


def test_the_version(capsys):
    assert command(capsys, "--version").out == f"onnxpress {onnxpress.__version__}\n"
    assert onnxpress.__version__[0].isdigit()


def test_the_objects_that_load_and_serve_return_keep_their_attributes():
    model = onnxpress.load(BUNDLE)
    assert {
        name: getattr(model, name) for name in dir(model) if name[0] != "_" and name not in ("embed", "forward")
    } == {
        "task": "text-classification",
        "precision": "int8",
        "engine": "onnxruntime",
        "engine_reason": "the bundle is older than the fused engine; build it again",
    }
    with onnxpress.serve(BUNDLE, port=0) as server:
        assert [name for name in dir(server) if name[0] != "_"] == ["close", "url", "wait"]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_a_keyword_of_the_same_name_and_default(name):
    keywords = dict(inspect.signature(getattr(onnxpress, name)).parameters)
    flags = {item.name: item for item in COMMANDS[name].params if item.name not in ("as_json", "timestamps", "draw")}
    assert set(flags) == set(keywords) - {"progress", "on_text"}
    for keyword, flag in flags.items():
        assert flag.param_type_name == "argument" or flag.opts[0] == f"--{keyword.replace('_', '-')}"
        default = keywords[keyword].default
        if not flag.required:
            assert flag.default == (",".join(map(str, default)) or None if isinstance(default, tuple) else default)


def assert_has_every_key(printed, result):
    if dataclasses.is_dataclass(result):
        assert list(printed) == [field.name for field in dataclasses.fields(result)]
        for key, value in printed.items():
            assert_has_every_key(value, getattr(result, key))
    elif isinstance(result, tuple | list):
        for pair in zip(printed, result, strict=True):
            assert_has_every_key(*pair)


@pytest.mark.parametrize(
    "words",
    [
        ["build", "{file}", "-o", "{out}", "--data", "{rows}"],
        ["quantize", "{file}", "{out}"],
        ["optimize", "{file}", "{out}"],
        ["verify", "{file}", "{file}"],
        ["bench", "{file}", "--seconds", "0"],
        ["inspect", "{bundle}"],
        ["run", "{bundle}", "the film"],
        ["push", "{bundle}", "owner/name", "--dry-run"],
    ],
    ids=lambda words: words[0],
)
def test_json_is_the_result_field_for_field(words, tmp_path, capsys, monkeypatch):
    function, results = getattr(onnxpress, words[0]), []

    def recording(*arguments, **keywords):
        results.append(function(*arguments, **keywords))
        return results[-1]

    monkeypatch.setitem(vars(onnxpress), words[0], recording)
    places = {"file": random_chain(tmp_path / "in/model.onnx"), "out": tmp_path / "out", "bundle": BUNDLE}
    places["rows"] = save_chain_data(tmp_path / "rows.npz")
    finished = command(capsys, *(word.format(**places) for word in words), "--json")
    assert finished.status == 0
    assert_has_every_key(json.loads(finished.out), results[0])
