"""What tuning does about the outliers of language models."""

import dataclasses

import numpy as np
import pytest
from tiny_models import feeds, save_chain

import onnxpress
from onnxpress.compression.gptq import round_weights
from onnxpress.compression.search import find_sensitivity
from onnxpress.compression.statistics import Accumulator
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.plan import Choice

WIDTH = 256


def test_one_huge_token_does_not_set_the_statistics():
    rows = np.random.default_rng(0).standard_normal((200, 16)).astype(np.float32)
    rows[0, 3] = 30_000
    accumulator = Accumulator(16, with_covariance=True)
    accumulator.add(rows)
    seen = accumulator.result()
    assert np.abs(seen.mean).max() < 0.5 and seen.variance.max() < 10 and rows[0, 3] == 30_000


@pytest.mark.parametrize("seed", range(5))
def test_rounding_takes_a_covariance_that_no_data_could_give(seed):
    random, accumulator = np.random.default_rng(seed), Accumulator(16, with_covariance=True)
    accumulator.add(random.standard_normal((2000, 16)).astype(np.float32))
    wrong = random.standard_normal((16, 16)).astype(np.float32) * 10**seed
    seen = dataclasses.replace(accumulator.result(), covariance=wrong + wrong.T)
    weights = random.standard_normal((16, 8)).astype(np.float32)
    assert np.abs(round_weights(weights, ChannelFormat(True, False), seen, "w")[1] - weights).max() < 0.2


def test_spikes_in_any_channel_are_mixed_away_only_if_the_budget_needs_it(tmp_path):
    random = np.random.default_rng(0)
    rows = random.standard_normal((240, WIDTH))
    rows[np.arange(240), random.integers(0, WIDTH, 240)] = 40 * random.choice([-1, 1], 240)
    model = save_chain(tmp_path / "m/model.onnx", [random.standard_normal((WIDTH, 64))])
    loose = onnxpress.build(model, tmp_path / "loose", data=feeds(rows)).files[0]
    strict = onnxpress.build(model, tmp_path / "strict", data=feeds(rows), min_agreement=0.99989).files[0]
    assert strict.passed and strict.fidelity.db > loose.fidelity.db + 1.5
    assert [weight.stored_as for weight in loose.weights] == ["int8"]
    assert {weight.name: weight.stored_as for weight in strict.weights} == {"w0": "int8", "channel_mixer": "fp32"}
    assert onnxpress.build(model, tmp_path / "again", data=feeds(rows), plan=tmp_path / "strict").passed


@pytest.mark.parametrize(("measurements", "alone"), [(0, 0), (14, 1), (1000, 100)])
def test_the_worst_layer_is_found_long_before_all_are_measured(measurements, alone):
    errors, calls = {f"w{index}": 500.0 if index == 61 else 1.0 for index in range(100)}, []

    def db(plan):
        calls.append(plan)
        return -10 * np.log10(sum(errors[name] for name, choice in plan.items() if choice.scheme))

    plan = dict.fromkeys(errors, Choice("int8"))
    found = find_sensitivity(plan, list(errors), {}, db, lambda: len(calls) < measurements)
    assert found.measured_alone >= alone and set(found.errors) == set(errors)
    assert not measurements or found.errors == pytest.approx(errors)
