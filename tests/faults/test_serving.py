"""One loaded model, called from many threads and many times."""

import sys
from concurrent.futures import ThreadPoolExecutor

import own_process
import pytest
from made_up_bundles import KINDS, call, measure_growth

import onnxpress


@pytest.mark.parametrize("kind", KINDS)
def test_threads_get_the_answers_that_one_caller_gets(made_up, kind):
    shared, alone, usual = onnxpress.load(made_up[kind]), onnxpress.load(made_up[kind]), sys.getswitchinterval()
    expected = [call(alone, kind, number) for number in range(96)]
    assert len(set(map(repr, expected))) > 10  # or an answer could go to the wrong caller unnoticed
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda number: call(shared, kind, number), range(96))) == expected
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize("kind", KINDS)
def test_memory_stays_flat(made_up, kind):
    # Native code's caches show only in resident memory, and only after many calls: words for the tokenizer's, and
    # lengths for ONNX Runtime's.
    calls, results = {"text": 10_000, "audio": 3_000}.get(kind, 500), own_process.context().SimpleQueue()
    assert own_process.status(own_process.start(measure_growth, made_up[kind], kind, calls, results)) == 0
    resident_bytes, objects = results.get()
    assert resident_bytes < (8e5 if kind == "audio" else 6e6)  # the tokenizer keeps its first 10,000 words
    assert objects < 250
