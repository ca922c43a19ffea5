"""Calibration, the budget and the search, on chains of products."""

import numpy as np
import pytest
from tiny_models import chain_data, command, feeds, random_chain, save_chain

import onnxpress

WIDTH = 64


def rows(count=96, seed=1):
    return np.random.default_rng(seed).standard_normal((count, WIDTH))


def fragile_chain(path):
    """w4 gets each input twice, with huge weights that cancel, so rounding them swamps what is left."""
    random = np.random.default_rng(0)
    weights = list(random.standard_normal((8, WIDTH, WIDTH)) * np.sqrt(2 / WIDTH))
    half = WIDTH // 2
    weights[3][:, half:] = weights[3][:, :half]
    huge = random.standard_normal((half, WIDTH)) * 30
    weights[4] += np.concatenate([huge, -huge])
    return save_chain(path, weights)


def test_the_fragile_layer_is_raised_and_named(tmp_path):
    model = fragile_chain(tmp_path / "m/model.onnx")
    result = onnxpress.build(model, tmp_path / "out", data=feeds(rows()), min_agreement=0.995)
    assert result.passed
    (raised,) = (weight for weight in result.files[0].weights if weight.stored_as != "int8")
    assert (raised.name, raised.stored_as) == ("w4", "fp32")
    assert "sensitive" in raised.reason


def test_a_budget_that_cannot_be_met_exits_1_and_names_the_layers(tmp_path, capsys):
    np.savez(tmp_path / "rows.npz", x=rows().astype(np.float32))
    model = fragile_chain(tmp_path / "m/model.onnx")
    done = command(
        capsys, "build", model, "-o", tmp_path / "out", "--data", tmp_path / "rows.npz", "--min-agreement", "0.99999"
    )
    assert done.status == 1
    blamed = next(line for line in done.out.splitlines() if "Most to blame" in line)
    assert blamed.strip().startswith("Most to blame: w4, ")
    assert onnxpress.verify(tmp_path / "out").passed is False


def test_a_search_out_of_time_says_so(tmp_path):
    model = fragile_chain(tmp_path / "m/model.onnx")
    result = onnxpress.build(model, tmp_path / "out", data=feeds(rows()), min_agreement=0.995, search_seconds=0)
    assert any("Time ran out" in note for note in result.files[0].notes)


@pytest.mark.parametrize(("precision", "gain"), [("int8", 6), ("int8-weights", 3), ("int4", 3)])
def test_calibration_gains_on_samples_that_it_did_not_see(tmp_path, precision, gain):
    model = random_chain(tmp_path / "m/model.onnx", layers=1)
    correlated = rows(400)[:, :8] @ rows(8, seed=2) + 0.3 * rows(400, seed=3)
    data = feeds(correlated * np.where(np.arange(WIDTH) == 5, 40, 1) + 3)
    plain, calibrated = (
        onnxpress.build(
            model, tmp_path / str(on), precision=precision, data=data, calibration=on, min_agreement=0
        ).files[0]
        for on in (False, True)
    )
    assert calibrated.fidelity.db > plain.fidelity.db + gain


def test_a_plan_refuses_other_samples(tmp_path):
    model, data = random_chain(tmp_path / "m/model.onnx"), rows() * np.logspace(-1, 1, WIDTH)
    onnxpress.build(model, tmp_path / "first", data=feeds(data))
    with pytest.raises(onnxpress.OnnxpressError, match="other samples"):
        onnxpress.build(model, tmp_path / "second", plan=tmp_path / "first", data=feeds(data + 1))


def test_made_up_inputs_never_calibrate(tmp_path):
    result = onnxpress.build(random_chain(tmp_path / "m/model.onnx"), tmp_path / "out")
    assert result.samples.origin == "made-up"
    assert all(weight.db is None for weight in result.files[0].weights)


def test_auto_keeps_one_file_that_fits_and_says_why_not_the_others(tmp_path):
    model = random_chain(tmp_path / "m/model.onnx", width=128)
    data = chain_data(width=128)
    result = onnxpress.build(model, tmp_path / "out", precision="auto", data=data, max_size="45kB", min_agreement=0.9)
    assert [path.name for path in (result.bundle / "onnx").iterdir()] == ["model_q4.onnx"]
    assert result.passed
    assert any("fp32 fails 'at most 0.045 MB'" in note for note in result.notes)


def test_activations_that_would_overflow_fp16_stay_in_fp32(tmp_path):
    weights = (
        np.random.default_rng(0).standard_normal((4, WIDTH, WIDTH)) * np.array([0.1, 9000, 0.0001, 0.1])[:, None, None]
    )
    result = onnxpress.build(
        save_chain(tmp_path / "m/model.onnx", weights), tmp_path / "out", precision="fp16", data=feeds(rows())
    )
    stored = {weight.name: weight for weight in result.files[0].weights}
    assert [stored[f"w{index}"].stored_as for index in range(4)] == ["fp16", "fp32", "fp32", "fp16"]
    assert "overflow" in stored["w1"].reason


def test_a_miss_on_the_judging_samples_leads_to_a_closer_plan(tmp_path):
    """Only the judging samples, every second row, use the inputs whose weights round badly."""
    random = np.random.default_rng(0)
    weights = list(random.standard_normal((4, WIDTH, WIDTH)) * np.sqrt(2 / WIDTH))
    huge = random.standard_normal(WIDTH) * 3
    weights[0][:2] = 0
    weights[0][0] += huge
    weights[0][1] -= huge
    data = rows()
    data[:, :2] = np.where(np.arange(len(data)) % 2, 300, 0)[:, None]
    model = save_chain(tmp_path / "m/model.onnx", weights)
    result = onnxpress.build(model, tmp_path / "out", data=feeds(data), min_agreement=0.995, calibration=False)
    assert result.passed
    assert [weight.name for weight in result.files[0].weights if weight.reason] == ["w0"]
    assert "This is plan 2" in result.files[0].notes[-1]
