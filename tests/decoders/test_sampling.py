"""Sampling, stop strings and conversations, against Transformers."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import save_decoder

import onnxpress
from onnxpress.runtime.generation.sampling import Sampling
from onnxpress.runtime.generation.stopping import StopStrings

TURNS = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "no"), ("user", "yes?"))]


@given(st.integers(0, 999), st.floats(0.2, 3), st.integers(0, 70), st.floats(0.05, 1), st.floats(0, 0.5))
def test_the_shares_are_those_of_transformers_warpers(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 2, 60)
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or 60)]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.from_numpy(logits)[None]).softmax(1)[0]
    tokens, shares = Sampling(temperature, top_k, top_p, min_p).shares(logits)
    np.testing.assert_allclose(np.bincount(tokens, shares, 60), expected, atol=1e-9)


def test_tokens_are_drawn_as_often_as_their_shares():
    random, sampling = np.random.default_rng(0), Sampling(1, 0, 1, 0)
    counts = Counter(sampling.draw(np.log([0.1, 0.6, 0.3]), random) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx([0.1, 0.6, 0.3], abs=0.03)


@given(st.lists(st.text("ab", min_size=1, max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_streamed_text_never_has_to_be_taken_back(pieces, stop):
    stops = StopStrings([stop], "".join)
    final = "".join(pieces).partition(stop)[0]
    assert stops.text(pieces) == final
    assert all(final.startswith(stops.settled(pieces[:count])) for count in range(len(pieces)))


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    folder = save_decoder(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 3, "eos_token_id": 0}))
    result = onnxpress.build(folder, tmp_path_factory.mktemp("out") / "bundle", precision="fp32", samples=4)
    assert result.passed
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return onnxpress.load(result.bundle), original, transformers.AutoTokenizer.from_pretrained(folder)


def test_the_models_own_settings_are_followed_and_a_seed_repeats_them(sampler):
    model, original, tokenizer = sampler
    best = original(**tokenizer("Once", return_tensors="pt")).logits[0, -1].topk(3).indices
    drawn = {model("Once", max_new_tokens=1, seed=seed)[0].text for seed in range(40)}
    assert drawn == {tokenizer.decode([token], skip_special_tokens=True) for token in best}
    assert model("Once", max_new_tokens=9, seed=5) == model(["Once", "Twice more"], max_new_tokens=9, seed=5)[:1]


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_a_conversation_with_a_system_prompt_goes_on_as_in_transformers(sampler, penalty):
    model, original, tokenizer = sampler
    turns = [{"role": "system", "content": "Be brief."}, *TURNS]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = original.generate(**inputs, do_sample=False, max_new_tokens=12, repetition_penalty=penalty)
    expected = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    options = {"system": "Be brief.", "temperature": 0, "max_new_tokens": 12, "repetition_penalty": penalty}
    assert model(TURNS, **options)[0].text == expected
    stop = next(character for character in reversed(expected) if character != "\ufffd")
    (stopped,) = model(TURNS, stop=stop, **options)
    assert (stopped.text, stopped.finish_reason) == (expected.partition(stop)[0], "stop")
