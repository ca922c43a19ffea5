"""One loaded model, called from many threads, from forked processes and many times."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import own_process
import pytest
from made_up_bundles import KINDS, call, measure_growth

import onnxpress
from onnxpress.runtime import session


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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", ["text", "image", "generation"])
def test_a_forked_child_can_call_drop_reload_and_exit(tmp_path, kind):
    words = [sys.executable, Path(own_process.__file__).with_name("forked_servers.py"), kind]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("has changed or gone") == 2 and "Exception" not in done.stderr


def test_a_session_is_freed_by_the_process_that_made_it(made_up):
    opened = session.Session(made_up["text"] / "onnx/model.onnx", threads=2)
    with opened._session.use() as runtime:
        watched = weakref.ref(runtime)
    del opened, runtime
    gc.collect()
    assert watched() is None


def test_a_device_is_refused_after_a_fork():
    with pytest.raises(onnxpress.OnnxpressError, match="Load the model only after forking"):
        session._for_child(None, ["CUDAExecutionProvider"], None, None)
