"""A bundle's program may be anything. It is refused, or it runs inside its own memory."""

import json
import random
import shutil
from unittest import mock

import numpy as np
import pytest
from fused_programs import guarded

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused.engine import FusedEngine

NUMBERS = [-(2**63), -65, -1, 0, 1, 2, 3, 16, 63, 64, 65, 96, 128, 2**14, 2**31, 2**63, 2**70]
OTHERS = [None, True, False, "", "rest", "../onnxpress.json", "uint8", "float32", 0.5, float("nan"), [], [0, 0], {}]
IDS = np.arange(5, 5 + 3 * 11).reshape(3, 11)
FEED = {"input_ids": IDS, "attention_mask": (IDS % 11 < [[11], [4], [7]]) * 1, "token_type_ids": IDS * 0}


def places(item):
    """Each container in the JSON, with one of its keys."""
    for key in item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
        yield item, key
        yield from places(item[key])


def mutate(content, chance):
    every = list(places(content))
    for holder, key in chance.sample(every, chance.choice([1, 1, 2])):
        alike = [other[name] for other, name in every if name == key and type(other[name]) is type(holder[key])]
        near = [holder[key] + step for step in (-1, 1)] + NUMBERS if type(holder[key]) is int else OTHERS
        holder[key] = json.loads(json.dumps(chance.choice(chance.choice([alike or near, near, near]))))


@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_mutated_program_is_refused_or_harmless(classifier, tmp_path, at_the_end):
    folder = shutil.copytree(classifier.bundle / "onnx", tmp_path / "onnx")
    program, chance, ran = folder / "model_quantized.fused", random.Random(at_the_end), 0
    whole = program.read_bytes()
    for _ in range(400):
        mutate(content := json.loads(whole), chance)
        program.write_text(json.dumps(content), encoding="utf-8")
        with mock.patch.object(memory, "allocate", guarded(at_the_end)):
            try:
                FusedEngine(folder / "model_quantized.onnx", 2)(FEED)
                ran += 1
            except OnnxpressError as error:
                assert "damaged" in str(error) or "fails on this input" in str(error) or "needs the input" in str(error)
    assert 20 < ran < 380


def test_what_a_graph_hands_to_a_program_is_not_trusted_either(classifier):
    engine, chance = FusedEngine(classifier.bundle / "onnx/model_quantized.onnx", 2), random.Random(0)
    first = engine._parts[0]
    spoilers = [
        *(lambda array: array[..., 1:], lambda array: array[:0], lambda array: array.T, lambda array: array[None]),
        *(lambda array: array * -9, lambda array: array * 10**6, np.zeros_like, np.ones_like, np.ravel),
        lambda array: np.concatenate([array, array], -1),
        lambda array: np.full(array.shape, np.nan),
    ]
    outcomes = set()
    for _ in range(300):
        given = dict(first(FEED))
        for name in chance.sample(sorted(given), chance.choice([1, 2])):
            given[name] = chance.choice(spoilers)(given[name])
        engine._parts[0], engine._parts[1]._idle = lambda values, given=given: given, []
        with mock.patch.object(memory, "allocate", guarded(True)):
            try:
                outcomes.add(bool(engine(FEED)))
            except OnnxpressError:
                outcomes.add(False)
    assert outcomes == {True, False}
