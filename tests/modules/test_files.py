"""file.py:Class, files of weights, and what may run code."""

import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from tiny_models import command

import onnxpress
from onnxpress import OnnxpressError

X = {"x": np.ones((2, 4), np.float32)}
CODE = """
import pathlib
import torch
from its_neighbour import WIDTH

pathlib.Path(__file__).with_name("ran").touch()
print("hello")

class Net(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.head = torch.nn.Linear(WIDTH, classes)
        self.twin = self.head
        self.register_buffer("places", torch.arange(3), persistent=False)

    def forward(self, x):
        return self.head(x)

def make():
    return Net(3)

def broken():
    return 1 / 0
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "its_neighbour.py").write_text("WIDTH = 4")
    (tmp_path / "net.py").write_text(CODE)
    return tmp_path / "net.py"


def state(prefix="", classes=3):
    return {f"{prefix}head.weight": torch.ones(classes, 4), f"{prefix}head.bias": torch.ones(classes)}


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 3)
        self.load_state_dict(state())

    def forward(self, x):
        return self.head(x)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: safetensors.torch.save_file(state(), path),
        lambda path: torch.save({key: item.half() for key, item in state().items()}, path),
        lambda path: torch.save(state("module._orig_mod."), path),
        lambda path: torch.save({"epoch": 3, "state_dict": state("model."), "ema": state(classes=1)}, path),
        lambda path: torch.save({**state(), "places": torch.arange(3)}, path, _use_new_zipfile_serialization=False),
    ],
)
def test_weights_in_any_usual_form(opened, code, save):
    save(code.with_name("weights"))
    source = opened(f"{code}:make", X, weights=code.with_name("weights"))
    assert (source.run(X)["output"] == 5).all()
    assert source.name == "net.py:make"


def test_keys_that_do_not_fit_are_listed(opened, code):
    torch.save({"head.weight": torch.ones(5, 4), "other": torch.ones(1)}, code.with_name("w.pt"))
    with pytest.raises(OnnxpressError) as caught:
        opened(f"{code}:make", X, weights=code.with_name("w.pt"))
    for part in ("Missing from the file: head.bias", "Not in the module: other", "[5, 4] in the file and [3, 4]"):
        assert part in str(caught.value)


def test_weights_do_not_go_into_the_callers_module(opened, tmp_path):
    torch.save({key: 2 * item for key, item in state().items()}, tmp_path / "w.pt")
    module = Holder()
    assert (opened(module, X, weights=tmp_path / "w.pt").run(X)["output"] == 10).all()
    assert (module.head.weight == 1).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save({"args": argparse.Namespace(), "model": state()}, path),
        lambda path: torch.save(torch.nn.ModuleDict({"head": Holder().head}), path),
        lambda path: torch.jit.trace(Holder(), torch.ones(1, 4)).save(path),
    ],
)
def test_pickles_need_the_flag(opened, code, save):
    save(weights := code.with_name("w.pt"))
    with pytest.raises(OnnxpressError, match="--allow-pickle"):
        opened(f"{code}:make", X, weights=weights)
    assert (opened(f"{code}:make", X, weights=weights, allow_pickle=True).run(X)["output"] == 5).all()


def test_a_whole_pickled_module(opened, tmp_path):
    torch.save(Holder().head, tmp_path / "whole.pt")
    torch.save(state(), tmp_path / "state.pt")
    with pytest.raises(OnnxpressError, match="--allow-pickle"):
        opened(tmp_path / "whole.pt", (X["x"],))
    assert opened(tmp_path / "whole.pt", (X["x"],), allow_pickle=True).name == "whole.pt"
    with pytest.raises(OnnxpressError, match=r"--weights state\.pt"):
        opened(tmp_path / "state.pt", X)


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("", {}, "Say what to build"),
        (":Nett", {}, "It defines: Net, make, broken"),
        (":Net", {}, "missing a required argument: 'classes'"),
        (":Net", {"init": "{classes: 3}"}, "--init is not JSON"),
        (":broken", {}, r"net.py:\d+ \(`return 1 / 0`\): ZeroDivisionError"),
        (".py:Net", {}, "There is no file"),
        (":make", {"weights": "nowhere.pt"}, "There is no file nowhere.pt"),
        (":make", {"weights": __file__}, "Cannot read"),
    ],
)
def test_code_that_gives_no_module(opened, code, suffix, options, message):
    with pytest.raises(OnnxpressError, match=message):
        opened(f"{code}{suffix}", X, **options)


def test_module_options_need_a_module(bert, tmp_path):
    for call in (onnxpress.build, onnxpress.verify):
        with pytest.raises(OnnxpressError, match="Only a PyTorch module takes --weights"):
            call(bert, tmp_path / "out", weights="w.pt")


def test_the_command_and_a_manifest_that_names_code(code, capsys, tmp_path):
    np.savez(tmp_path / "x.npz", **X)
    torch.save(state(), tmp_path / "w.pt")
    out, flags = tmp_path / "out", ["--init", '{"classes": 3}', "--weights", tmp_path / "w.pt", "--output-names", "y"]
    flags += ["--example-inputs", tmp_path / "x.npz", "--dynamic-axes", '{"x": {"0": "rows"}}']
    built = command(capsys, "build", f"{code}:Net", "-o", out, "--precision", "fp32", "--json", *flags)
    assert json.loads(built.out)["passed"]
    assert command(capsys, "verify", f"{code}:Net", out, *flags).status == 0
    assert not (tmp_path / "__pycache__").exists()
    for file in (file for file in out.rglob("*") if file.is_file()):
        assert str(tmp_path).encode() not in file.read_bytes()

    (tmp_path / "ran").unlink()
    manifest = json.loads((out / "onnxpress.json").read_text())
    for revision in (None, "", "main"):
        (out / "onnxpress.json").write_text(json.dumps(manifest | {"source": f"{code}:make", "revision": revision}))
        assert command(capsys, "verify", out, "--data", tmp_path / "x.npz").status == 2
    assert not (tmp_path / "ran").exists()
