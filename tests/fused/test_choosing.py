"""Which engine runs a bundle, and how the fused one lives with threads, forks, pickles and its cache."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from released_bundles import KEPT
from tiny_models import command, save_bert

import onnxpress
from onnxpress.evaluation.evaluator import Evaluator
from onnxpress.pipeline.building import fused as building
from onnxpress.results import Speed
from onnxpress.runtime.fused.engine import FusedEngine
from onnxpress.runtime.fused.kernels import compiler
from onnxpress.runtime.fused.kernels.compiler import INSTRUCTIONS_VARIABLE
from onnxpress.runtime.fused.kernels.instruction_sets import INSTRUCTION_SETS
from onnxpress.runtime.tensors import sqnr

TEXTS = ["the good film " * (1 + number % 9) + str(number) for number in range(70)]
ANSWER = (
    "import sys, onnxpress; m = onnxpress.load(sys.argv[1], threads=2); print(m.engine, m.engine_reason, m('good'))"
)


def scores(model, texts=TEXTS, **options):
    return [(item.labels[0].label, item.labels[0].score) for item in model(texts, **options)]


def in_new_process(bundle, before="", **variables):
    words = [sys.executable, "-c", f"{before}\n{ANSWER}", bundle]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, encoding="utf-8", check=True).stdout


def test_it_is_the_default_and_the_verdict_times_both(classifier):
    (file,) = classifier.files
    assert (file.fused.passed, file.fused_layers, file.why_not_fused) == (True, (2, 2), "")
    assert len(file.fused.speeds) == len(file.speeds) == 2 and file.fused.size < 1.5 * file.size
    assert any(check.name.startswith("against ONNX Runtime") and check.passed for check in file.fused.checks)
    assert "in the fused engine" in (classifier.bundle / "report.html").read_text(encoding="utf-8")
    assert [path.name for path in classifier.bundle.rglob("*.onnx")] == ["model_quantized.onnx"]
    assert [onnxpress.load(classifier.bundle, engine=e).engine for e in (None, "fused", "onnxruntime")] == [
        *("fused", "fused", "onnxruntime")
    ]


def test_each_interface_takes_the_engine(classifier, capsys):
    with onnxpress.serve(classifier.bundle, port=0) as server:
        assert httpx.get(f"{server.url}info").json()["engine"] == "fused"
    said = [
        command(capsys, "run", classifier.bundle, "good", "--json", "--engine", e) for e in ("fused", "onnxruntime")
    ]
    assert [own.status for own in said] == [0, 0] and said[0].out != said[1].out
    assert command(capsys, "run", classifier.bundle, "good", "--engine", "tvm").status == 2
    assert any("(fused)" in check.name and check.passed for check in onnxpress.verify(classifier.bundle).checks)
    both = [classifier.bundle, classifier.bundle / classifier.files[0].path]
    timings = onnxpress.bench(both, batch_sizes=1, lengths=8, seconds=0).timings
    assert [timing.model.rpartition(".")[2] for timing in timings] == ["fused", "onnx"]


def test_forward_gives_the_files_answers_under_any_mask(classifier):
    random = np.random.default_rng(0)
    ours, stock = (onnxpress.load(classifier.bundle, engine=engine) for engine in ("fused", "onnxruntime"))
    masks = [[1] * 9, [1] * 4 + [0] * 5, [0] * 5 + [1] * 4, [0, 1, 0, 1, 1, 0, 0, 1, 0], [0] * 9, [2] * 9]
    for mask in masks:
        ids = random.integers(5, 60, (24, 9))
        feed = {"input_ids": ids, "attention_mask": np.tile(mask, (24, 1)), "token_type_ids": ids % 2}
        assert sqnr(stock.forward(feed).values(), ours.forward(feed).values()) > 22, mask
    with pytest.raises(onnxpress.OnnxpressError, match=r"model_quantized\.onnx needs the input"):
        ours.forward({"input_ids": ids})
    with pytest.raises(onnxpress.OnnxpressError, match="fails on this input"):
        ours.forward({**feed, "input_ids": ids + 10**6})


def test_an_answer_has_the_same_bits_in_any_batch_on_any_threads(classifier, instructions, monkeypatch):
    monkeypatch.setenv(INSTRUCTIONS_VARIABLE, instructions.name)
    alone = scores(onnxpress.load(classifier.bundle, threads=1, engine="fused"), batch_size=1)
    model = onnxpress.load(classifier.bundle, threads=3, engine="fused")
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda size: scores(model, batch_size=size), [2, 7, 32, 70] * 3)) == [alone] * 12


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_a_pickle_give_the_same_answers(classifier):
    forking = f"""
import os, sys, onnxpress
model = onnxpress.load(sys.argv[1], threads=2)
expected = model({TEXTS})
if not os.fork():
    os._exit(model({TEXTS}) != expected)
assert os.wait()[1] == 0 and model({TEXTS}) == expected
"""
    assert in_new_process(classifier.bundle, forking).startswith("fused")
    copy = pickle.loads(pickle.dumps(model := onnxpress.load(classifier.bundle)))
    assert copy.engine == "fused" and scores(copy) == scores(model)


def test_a_damaged_or_unwritable_cache_costs_only_time(classifier, tmp_path):
    expected = in_new_process(classifier.bundle, ONNXPRESS_CACHE=str(tmp_path))
    entries = list((tmp_path / "fused").iterdir())
    assert expected.startswith("fused") and entries
    for number, entry in enumerate(entries):
        entry.write_bytes([b"", entry.read_bytes()[:-9], entries[0].read_bytes()][number % 3])
    assert in_new_process(classifier.bundle, ONNXPRESS_CACHE=str(tmp_path)) == expected
    assert in_new_process(classifier.bundle, ONNXPRESS_CACHE=str(entries[0])) == expected


def test_where_it_cannot_run_the_reason_is_given(classifier, monkeypatch):
    said = in_new_process(classifier.bundle, "import sys; sys.modules['llvmlite'] = None")
    assert said.startswith("onnxruntime llvmlite is not installed")
    older = onnxpress.load(KEPT / "format-2/classifier")
    assert older.engine == "onnxruntime" and "build it again" in older.engine_reason
    monkeypatch.setenv(INSTRUCTIONS_VARIABLE, "AMX")
    assert "does not have" in onnxpress.load(classifier.bundle).engine_reason
    with pytest.raises(onnxpress.OnnxpressError, match="cannot run this file"):
        onnxpress.load(classifier.bundle, engine="fused")


def test_kernels_that_are_wrong_on_this_machine_are_not_used(classifier, tmp_path, monkeypatch):
    call = FusedEngine.__call__
    monkeypatch.setenv("ONNXPRESS_CACHE", str(tmp_path))
    monkeypatch.setattr(FusedEngine, "__call__", lambda *own: {name: -array for name, array in call(*own).items()})
    model = onnxpress.load(classifier.bundle)
    assert model.engine == "onnxruntime" and "stored answers" in model.engine_reason


def test_a_changed_program_is_refused(classifier, tmp_path):
    bundle = shutil.copytree(classifier.bundle, tmp_path / "b")
    (bundle / "onnx/model_quantized.fused").write_bytes(b"{}")
    with pytest.raises(onnxpress.OnnxpressError, match="has changed"):
        onnxpress.load(bundle)
    assert onnxpress.load(bundle, engine="onnxruntime")("good")


def test_programs_that_fail_their_checks_are_left_out(tmp_path, monkeypatch):
    write = building.write_fused

    def write_wrongly(*arguments):
        fusing = write(*arguments)
        content = json.loads(fusing.files[0].read_bytes())
        for operation in content["parts"][1]["operations"]:
            operation |= {"scale": 3.0} if "scale" in operation else {}
        fusing.files[0].write_text(json.dumps(content), encoding="utf-8")
        return fusing

    monkeypatch.setattr(building, "write_fused", write_wrongly)
    result = onnxpress.build(save_bert(tmp_path / "m"), tmp_path / "b", precision="int8", samples=16, min_agreement=0)
    assert result.passed and result.files[0].fused is None and "against ONNX Runtime" in result.files[0].why_not_fused
    assert not list(result.bundle.rglob("*.fused*"))
    assert onnxpress.load(result.bundle).engine_reason == result.files[0].why_not_fused


def test_kernels_that_are_clearly_slower_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "speeds", lambda *_: [(Speed("one at a time", ms, 99, 99 / ms),) for ms in (10, 12)])
    result = onnxpress.build(save_bert(tmp_path / "m"), tmp_path / "b", precision="int8", samples=16, min_agreement=0)
    assert "slower" in onnxpress.load(result.bundle).engine_reason and not list(result.bundle.rglob("*.fused*"))


@pytest.mark.parametrize(("processor", "name"), [("znver2", "AVX2-Zen"), ("znver3", "AVX2"), ("skylake", "AVX2")])
def test_a_row_for_some_processors_is_the_default_only_there(monkeypatch, processor, name):
    monkeypatch.delenv(INSTRUCTIONS_VARIABLE, raising=False)
    monkeypatch.setattr(compiler, "runnable", lambda: [row for row in INSTRUCTION_SETS if "AVX2" in row.name])
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: processor)
    assert compiler.chosen_instructions().name == name
    monkeypatch.setenv(INSTRUCTIONS_VARIABLE, "avx2-zen")
    assert compiler.chosen_instructions().name == "AVX2-Zen"
