"""Builds that never hold the weights."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import chain_data, command, random_chain, save_bert, save_decoder, save_vit

import onnxpress
from onnxpress.compression.workbench import Workbench
from onnxpress.evaluation.dummy_inputs import Case, make_feed
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.graph.tensors import Chunked
from onnxpress.pipeline.building import streamed
from onnxpress.runtime.fused.kernels.compiler import why_unavailable
from onnxpress.runtime.workers import WorkerDiedError, in_own_process

RANKING = {"score_tokens": ("yes", "no")}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("qwen"), dtype="bfloat16", shard="40KB", num_hidden_layers=1)


def resaved(folder):
    """In bf16 but for the norms and one matrix, and with the tied table saved twice."""
    torch.manual_seed(1)
    tensors = {
        name: item + 0.01 * torch.randn(item.shape) for name, item in load_file(folder / "model.safetensors").items()
    }
    tensors = {n: t if "norm" in n or "0.mlp.up" in n else t.bfloat16() for n, t in tensors.items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    return folder


@pytest.fixture
def no_scratch_copies(monkeypatch):
    monkeypatch.delattr(Workbench, "open")


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: (save_decoder(folder, dtype="bfloat16", shard="40KB"), RANKING),
        lambda folder: (save_decoder(folder, "gpt2", dtype="float16"), RANKING),
        lambda folder: (save_bert(folder, "BertForMaskedLM"), {}),
        lambda folder: (resaved(save_decoder(folder)), RANKING),
        lambda folder: (save_vit(folder), {}),
    ],
)
def test_a_streamed_original_answers_as_a_held_one(tmp_path, save):
    folder, options = save(tmp_path)
    held, streamed = (open_source(SourceOptions(str(folder), held_bytes=most, **options)) for most in (None, 0))
    assert streamed.streamed and not held.streamed
    feed = make_feed(held.inputs, Case(2, 9, "right"))
    for name, expected in held.run(feed).items():
        np.testing.assert_allclose(streamed.run(feed)[name], expected, atol=1e-5)


def test_every_matrix_of_the_graph_is_still_in_its_file(sharded):
    graph = open_source(SourceOptions(str(sharded), held_bytes=0, **RANKING)).export().graph.graph
    matrices = [value.const_value for value in graph.initializers.values() if value.const_value.size > 1000]
    assert len(matrices) == 8 and all(isinstance(tensor, Chunked) and tensor.in_file for tensor in matrices)


def test_no_verify_is_never_reported_as_passed(capsys, sharded, tmp_path, no_scratch_copies):
    out, options = tmp_path / "out", ("--score-tokens", "yes,no", "--precision", "int8-weights,int4", "--no-verify")
    finished = command(capsys, "build", sharded, "-o", out, *options)
    assert finished.status == 0 and "NOT CHECKED" in finished.out and "Passed" not in finished.out
    assert [model["passed"] for model in json.loads((out / "onnxpress.json").read_text())["models"].values()] == [
        None
    ] * 2
    assert "Not checked" in (out / "report.html").read_text() and "passed its" not in (out / "README.md").read_text()
    assert 0 < onnxpress.run(out, "Paris.", query="Where?", precision="int4")[0].score < 1
    alone = onnxpress.verify(out)
    assert not alone.passed and "verify ORIGINAL" in alone.checks[-1].note
    assert onnxpress.verify(sharded, out, samples=8, min_agreement=0.1).comparisons[0].fidelity.db > 20


def test_a_model_too_large_to_tune_is_still_checked(sharded, tmp_path, monkeypatch, no_scratch_copies):
    monkeypatch.setattr("onnxpress.evaluation.memory.spare_memory", lambda allowed: 10**10)
    result = onnxpress.build(sharded, tmp_path, max_memory="500MB", samples=16, min_agreement=0.7, **RANKING)
    assert result.passed and result.files[0].fidelity.db > 20 and result.samples.tuned_on == 0
    assert any("too large" in note for note in result.notes) and onnxpress.verify(tmp_path).passed


@pytest.mark.skipif(bool(why_unavailable()), reason="no kernel runs on this machine")
def test_a_streamed_int8_build_runs_in_the_fused_engine(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpress.evaluation.memory.spare_memory", lambda allowed: 10**10)
    options = {"precision": "int8", "samples": 16, "min_agreement": 0.7, **RANKING}
    result = onnxpress.build(sharded, tmp_path, max_memory="500MB", **options)
    (file,) = result.files
    assert any("too large" in note for note in result.notes)
    assert file.fused.passed and file.fused_layers == (1, 1) and file.fused.fidelity.db > 20
    assert onnxpress.load(tmp_path).engine == "fused"


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * (-1 if x.shape[1] > 100 else 1)


def test_a_streamed_graph_that_is_wrong_at_another_shape_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpress.evaluation.memory.spare_memory", lambda allowed: 10**10)
    example = {"x": torch.randn(2, 7, 64)}
    result = onnxpress.build(Branching(64, 64), tmp_path, example_inputs=example, max_memory="500MB")
    assert result.passed is False and result.files[0].fidelity.met


def test_an_unmeasured_fp16_file_says_so_and_can_be_replayed(tmp_path):
    model = random_chain(tmp_path / "in" / "model.onnx")
    assert any(
        "fp16's range" in note for note in onnxpress.build(model, tmp_path / "a", precision="fp16", verify=False).notes
    )
    assert onnxpress.build(model, tmp_path / "b", plan=tmp_path / "a", data=chain_data()).passed


def test_checks_that_cannot_fit_are_not_run(capsys, tmp_path):
    model = random_chain(tmp_path / "in" / "model.onnx")
    finished = command(capsys, "build", model, "-o", tmp_path / "out", "--max-memory", "100MB", "--json")
    result = json.loads(finished.out)
    assert finished.status == 1 and result["passed"] is None and result["files"][0]["fidelity"] is None
    assert "of memory" in result["files"][0]["checks"][0]["note"]


def test_a_check_whose_process_dies_is_not_run(tmp_path, monkeypatch):
    def die(*arguments):
        raise WorkerDiedError

    monkeypatch.setattr("onnxpress.evaluation.memory.spare_memory", lambda allowed: 10**10)
    monkeypatch.setattr(streamed.Artifact, "evaluated", lambda *arguments, **keywords: die())
    result = onnxpress.build(random_chain(tmp_path / "in" / "model.onnx"), tmp_path / "out", max_memory="100MB")
    assert result.passed is None and "died" in result.files[0].checks[0].note


def test_a_worker_that_is_killed_says_so():
    with in_own_process(dict) as worker:
        assert worker.ask("setdefault", "key", os.getpid()) == worker.ask("get", "key")
        worker._process.kill()
        with pytest.raises(WorkerDiedError):
            worker.ask("get", "key")


@pytest.mark.parametrize(
    "options", [{"precision": "auto"}, {"min_agreement": 0.9}, {"data": [{"x": np.ones((1, 64))}]}]
)
def test_options_that_need_a_run_are_refused_without_one(tmp_path, options):
    with pytest.raises(onnxpress.OnnxpressError, match="--no-verify"):
        onnxpress.build(random_chain(tmp_path / "in" / "model.onnx"), tmp_path / "out", verify=False, **options)
