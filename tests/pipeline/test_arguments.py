"""Python takes what the command line takes, and neither ignores an option."""

import numpy as np
import onnx
import pytest
from tiny_models import chain_data, random_chain, save_chain_data

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.arguments import as_columns, as_numbers, as_providers


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    onnxpress.build(random_chain(folder / "in/model.onnx"), folder / "out", data=chain_data())
    return folder


@pytest.mark.parametrize("given", ["8, 1", [8, 1, 8], np.array([1, 8]), ("1", "8")])
def test_numbers_in_any_form(given):
    assert as_numbers(given, "--lengths", 10) == [1, 8]
    assert as_numbers(8, "--lengths", 10) == [8]


@pytest.mark.parametrize("given", ["", "a", [], 1.5, [1.5], None, True, 0, "1,11"])
def test_what_is_no_number_in_range_is_refused(given):
    with pytest.raises(OnnxpressError, match="--lengths"):
        as_numbers(given, "--lengths", 10)


@pytest.mark.parametrize("given", ["cuda,cpu", ["cuda", "cpu"], ["cuda, cpu"]])
def test_providers_in_any_form(given):
    assert as_providers(given) == ("cuda", "cpu")


@pytest.mark.parametrize("given", ["text=a, b=c", ["text=a, b=c"], {"text": "a, b=c"}])
def test_columns_in_any_form(given):
    assert as_columns(given) == {"text": "a, b=c"}


def test_a_tilde_is_the_home_folder_everywhere(home, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    assert onnxpress.verify("~/out").passed
    save_chain_data(home / "rows.npz")
    assert onnxpress.verify("~/in/model.onnx", "~/out", data="~/rows.npz").passed
    assert onnxpress.bench("~/out", batch_sizes=1, seconds=0).timings[0].size == onnxpress.inspect("~/out").size


def test_what_is_never_run_gets_int8_weights_by_default(home):
    plans = (
        onnxpress.quantize(home / "in/model.onnx", home / "x.onnx", target=t, dry_run=True) for t in ("cpu", "gpu")
    )
    assert [plan.precision for plan in plans] == ["int8-weights"] * 2
    built = onnxpress.build(home / "in/model.onnx", home / "unchecked", verify=False)
    assert [file.precision for file in built.files] == ["int8-weights"]


@pytest.mark.parametrize(
    ("function", "path", "option", "value"),
    [
        (onnxpress.inspect, "in/model.onnx", "precision", "int8"),
        (onnxpress.verify, "out", "samples", 8),
        (onnxpress.verify, "out", "column", "text=a"),
        (onnxpress.load, "out", "threads", "two"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(home, function, path, option, value):
    with pytest.raises(OnnxpressError, match=f"--{option}"):
        function(home / path, **{option: value})


@pytest.mark.parametrize(
    ("call", "mentions"),
    [
        (lambda home: onnxpress.quantize(onnx.ModelProto(), home / "x.onnx"), "Save it to a file"),
        (lambda home: onnxpress.load(None), "A path is needed"),
        (lambda home: onnxpress.quantize(home / "in/model.onnx", home / "x.onnx", precision=["int4"]), "Choose one"),
        (lambda home: onnxpress.quantize(home / "in/model.onnx", home / "x.onnx", max_memory=3e6), "is 3 MB"),
        (lambda home: onnxpress.quantize(home / "in/model.onnx", home / "x.onnx", max_memory=-1), "such as 300MB"),
        (lambda home: onnxpress.verify(home / "in/model.onnx"), "two models"),
        (lambda home: onnxpress.build(home / "out", home / "again"), "model_quantized.onnx"),
    ],
)
def test_the_wrong_kind_of_thing_gets_advice(home, call, mentions):
    with pytest.raises(OnnxpressError, match=mentions):
        call(home)
