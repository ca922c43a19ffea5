"""Pruning: the blocks that are found, the cuts, and whole builds of tiny models with parts to spare."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers
from released_bundles import KEPT
from rewrite_kit import floats, graph, loaded, rewritten, run
from tiny_models import SIZES, command, save_bert, save_byte_tokenizer, save_vit
from tiny_pruning import texts, with_spare_parts

import onnxpress
from onnxpress.compression.finishing import finished
from onnxpress.compression.pruning.blocks import find_blocks
from onnxpress.compression.pruning.cutting import cut
from onnxpress.compression.pruning.interpreter import Run, Weights
from onnxpress.compression.pruning.pruner import Pruner, why_not_prunable
from onnxpress.compression.rewriting import Rewritten, rewrite_unchecked, rewriting_context
from onnxpress.compression.workbench import Workbench
from onnxpress.evaluation.classes import lost_classes
from onnxpress.evaluation.evaluator import Evaluator
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.graph.layout import to_bytes
from onnxpress.precisions import FP32
from onnxpress.progress import silent
from onnxpress.quantization.settings import Settings
from onnxpress.results import Check
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.fused.kernels.compiler import why_unavailable
from onnxpress.runtime.processors.image import dummy_image
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.tensors import sqnr
from onnxpress.targets import CPU, TARGETS


def feed_forward(between):
    body = f"a = MatMul(x, @up(8,64))  {between}  c = MatMul(b, @down(64,8))  y = Add(c, x)"
    return rewritten(graph("float[B,S,8] x", "float[B,S,8] y", body)).model


@pytest.mark.parametrize(
    ("between", "layers"),
    [
        ("b = Relu(a)", 1),
        ("s = Sigmoid(a)  b = Mul(a, s)", 1),
        ("g = MatMul(x, @gate(8,64))  s = Tanh(g)  b = Mul(a, s)", 2),
        ("b = Softmax(a)", 0),
        ("b = LayerNormalization(a, @gain(64))", 0),
        ("m = ReduceMean(a, $[-1])  b = Sub(a, m)", 0),
        ("r = Relu(a)  t = MatMul(r, @down(64,8))  b = MatMul(t, up)", 0),
    ],
)
def test_a_block_is_found_only_where_nothing_mixes_its_neurons_or_shares_its_weights(between, layers):
    assert [len(block.input_projections) for block in find_blocks(feed_forward(between))] == [layers] * bool(layers)


def test_an_operator_without_a_gradient_is_named():
    assert "Sin" in why_not_prunable(feed_forward("b = Sin(a)"))


def test_the_interpreter_agrees_with_onnx_runtime():
    body = """
        a = Slice(x, $[-1], $[-9], $[1], $[-2])  b = Pad(a, $[0,1,0,0,0,2])  c = Unsqueeze(b, $[-1,0])
        d = Squeeze(c, $[0,4])  e, f = Split<axis=-1>(d, $[4,6])  g = Gather<axis=2>(f, $[-1,0,2,2])
        h = Concat<axis=1>(e, g)  i = ReduceL2<keepdims=0>(h, $[1])  j = Clip(i, $0.5)  k = LpNormalization(j)
        l = Gemm<transB=1, alpha=2.0>(k, @w(3,4), @bias(3))  m = Reshape(l, $[0,1,-1])  y = Expand(m, $[2,1])
    """
    proto, x = graph("float[2,5,8] x", "float[2,2,3] y", body), floats(2, 5, 8)
    found = Run(Weights(), {"x": torch.from_numpy(x)})[loaded(proto).graph.outputs[0]]
    np.testing.assert_allclose(found.numpy(), run(proto, {"x": x})["y"], atol=1e-5)


def save_family(folder, family):
    torch.manual_seed(0)
    if family == "vit":
        return save_vit(folder, "ViTForImageClassification")
    sizes = {**SIZES, "vocab_size": save_byte_tokenizer(folder), "pad_token_id": 0, "max_position_embeddings": 64}
    sizes |= {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0}
    grouped = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16} if family == "qwen3" else {}
    config = transformers.AutoConfig.for_model(family, **sizes | grouped)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "qwen3", "vit"])
def test_each_structure_is_cut_as_if_its_units_were_silenced_and_refitting_helps(tmp_path, family):
    source = open_source(SourceOptions(str(save_family(tmp_path / "m", family))), tmp_path / "b")
    context, processor = rewriting_context(CPU, source.processor.task, False, False), source.processor
    canonical = rewrite_unchecked(source.export().graph, context, silent)
    samples = [
        Sample(image=dummy_image((32, 32), n)) if family == "vit" else Sample(t) for n, t in enumerate(texts(220))
    ]
    feed = next(processor.batches(samples[200:])).feed

    def logits(model, target=CPU):
        proto = onnx.load_from_string(to_bytes(finished(canonical.packed(model), Settings(FP32, target))[0]))
        return run(proto, feed, optimized=True)["logits"]

    with Sandbox() as sandbox:
        pruner = Pruner(canonical.canonical, Workbench(tmp_path, sandbox, CPU), processor, samples[:200], True, silent)
    blocks = pruner.blocks
    assert sum(block.attention is not None for block in blocks) == 2 and sum(b.width == 96 for b in blocks) == 2
    sizes = [
        next(o.size for o in options if o.size.units < block.units and o.size.value_size == options[0].size.value_size)
        for block, options in zip(blocks, pruner.options, strict=True)
    ]
    silenced = canonical.canonical.clone()
    for block, ranking, size in zip(find_blocks(silenced), pruner._rankings, sizes, strict=True):
        weights = block.output_projection.weight.const_value.numpy().copy()
        weights.reshape(block.units, -1)[ranking.order[size.units :]] = 0
        block.output_projection.weight.const_value = ir.Tensor(weights)
    unfitted = cut(canonical.canonical, pruner._rankings, sizes)[0]
    assert sqnr([logits(silenced)], [logits(unfitted)]) > 80
    original = source.run(feed)["logits"]
    assert sqnr([original], [logits(pruner.pruned(sizes, ""))]) > sqnr([original], [logits(unfitted)]) + 1

    # The narrowest heads, and a first feed-forward block that goes altogether, on every target.
    least = [min((o for o in options if o.size.units), key=lambda o: o.work).size for options in pruner.options]
    least[1] = pruner.options[1][-1].size
    small = pruner.pruned(least, "")
    assert blocks[1].name not in small.graph.initializers
    assert all(sqnr([logits(small)], [logits(small, target)]) > 80 for target in TARGETS)


def test_a_classifier_is_pruned_holds_on_further_rows_and_replays(tmp_path, capsys):
    folder = with_spare_parts(tmp_path / "m", "BertForSequenceClassification")
    (data := tmp_path / "rows.txt").write_text("\n".join(texts(1100)))
    done = command(capsys, "build", folder, "-o", tmp_path / "a", "--data", data, "--prune", "--min-agreement", "0.93")
    assert done.status == 0 and "chosen" in done.out and "pruned for data like yours" in done.out
    manifest = json.loads((tmp_path / "a/onnxpress.json").read_bytes())
    pruning = manifest["result"]["files"][0]["pruning"]
    assert manifest["models"]["int8"]["pruned"] and pruning["work"] < 0.55
    assert [block["kept"] for block in pruning["blocks"][:2]] == [1, 64]  # 32 neurons would be no faster
    assert {"on perturbed samples", "the pruned graph, packed in fp32"} <= {
        check["name"] for check in manifest["result"]["files"][0]["checks"] if check["passed"]
    }
    assert manifest["plans"]["int8"]["recipe"]["calibrated"]
    assert "pruned for one kind of data" in (tmp_path / "a/README.md").read_text()
    assert "64 of 96 neurons" in (tmp_path / "a/report.html").read_text()

    further = texts(400, seed=1)
    theirs = [row["label"] for row in transformers.pipeline("text-classification", str(folder))(further, batch_size=99)]
    ours = [item.labels[0].label for item in onnxpress.load(tmp_path / "a")(further)]
    assert len(set(theirs)) == 2 and np.mean(np.array(theirs) == ours) >= 0.93
    assert onnxpress.verify(tmp_path / "a").passed

    again = onnxpress.build(folder, tmp_path / "b", data=data, plan=tmp_path / "a")
    assert next(check for check in again.files[0].checks if "same bytes" in check.name).passed


def test_a_size_that_leaves_a_block_constant_rows_is_tried_and_rejected(tmp_path, monkeypatch):
    """Without its only attention block, a classifier's pooled token is the same for every text."""
    monkeypatch.setitem(SIZES, "num_hidden_layers", 1)
    folder = with_spare_parts(tmp_path / "m", "BertForSequenceClassification")
    result = onnxpress.build(folder, tmp_path / "a", data=texts(1100), prune=True, precision="fp32", min_agreement=0.9)
    assert result.passed and result.files[0].is_pruned
    assert not min(result.files[0].pruning.sizes, key=lambda size: size.work).meets_budget


def test_a_tagger_is_judged_by_its_entities(tmp_path):
    folder = with_spare_parts(tmp_path / "m", "BertForTokenClassification", id2label={0: "O", 1: "B-PER", 2: "B-LOC"})
    result = onnxpress.build(folder, tmp_path / "a", data=texts(1100), prune=True, precision="fp32", target="web")
    assert result.passed and result.files[0].is_pruned and result.files[0].fidelity.measure == "entity agreement"
    assert "each class by itself" in [check.name for check in result.files[0].checks]


def test_when_nothing_fits_the_model_stays_whole_and_says_so(tmp_path):
    result = onnxpress.build(
        save_bert(tmp_path / "m"),
        tmp_path / "a",
        data=texts(1100),
        prune=True,
        precision="fp32",
        min_agreement=0.999999,
    )
    assert result.passed and not result.files[0].is_pruned and result.files[0].fidelity.db > 70
    assert any("was not pruned, since no size" in note for note in result.files[0].notes)


def test_an_onnx_file_of_plain_arrays(tmp_path):
    proto = graph(
        "float[B,8] x",
        "float[B,8] y",
        "a = MatMul(x, @up(8,256))  b = Relu(a)  c = MatMul(b, @down(256,8))  y = Add(c, x)",
    )
    onnx.save(proto, tmp_path / "m.onnx")
    data = [{"x": row} for row in floats(1000, 1, 8)]
    result = onnxpress.build(tmp_path / "m.onnx", tmp_path / "a", data=data, prune=True, precision="fp32")
    assert result.passed and result.files[0].is_pruned
    assert (
        sqnr(
            [run(proto, {"x": floats(50, 8, seed=2)})["y"]],
            [np.array(onnxpress.run(tmp_path / "a", {"x": floats(50, 8, seed=2)})[0].outputs["y"])],
        )
        > 15
    )


@pytest.mark.parametrize(
    ("keywords", "mentions"),
    [
        ({}, "--data"),
        ({"data": texts(999)}, "wants 4,000 rows"),
        ({"data": texts(20) * 200}, "but has 20"),
        ({"data": [f"{text} {n}" for text in texts(20) for n in range(200)]}, "repeat another, or nearly"),
    ],
)
def test_it_needs_enough_rows(tmp_path, keywords, mentions):
    with pytest.raises(onnxpress.OnnxpressError, match=mentions):
        onnxpress.build(save_bert(tmp_path / "m"), tmp_path / "a", prune=True, **keywords)


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ("BertForSequenceClassification", {}),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}),
        ("BertForTokenClassification", {}),
    ],
)
def test_a_class_that_the_rows_lack_is_named(tmp_path, head, config):
    folder = with_spare_parts(tmp_path / "m", head, id2label={0: "common", 1: "usual", 2: "absent"}, **config)
    model = getattr(transformers, head).from_pretrained(folder)
    model.classifier.bias.data[2] = -20
    model.save_pretrained(folder)
    with pytest.raises(onnxpress.OnnxpressError, match=r"fewer than 10 of absent \(0\)\. "):
        onnxpress.build(folder, tmp_path / "a", data=texts(1100), prune=True)


def test_a_fault_in_packing_a_pruned_graph_keeps_it_from_being_shipped(tmp_path, monkeypatch):
    packed = Rewritten.packed

    def a_little_wrong(rewritten, graph):
        result = packed(rewritten, graph)
        if graph is not rewritten.canonical:
            weight = next(
                value
                for value in result.graph.initializers.values()
                if value.const_value.dtype == ir.DataType.FLOAT and value.const_value.size == 2
            )
            weight.const_value = ir.Tensor(weight.const_value.numpy() + 0.01)
        return result

    monkeypatch.setattr(Rewritten, "packed", a_little_wrong)
    folder = with_spare_parts(tmp_path / "m", "BertForSequenceClassification")
    result = onnxpress.build(folder, tmp_path / "a", data=texts(1100), prune=True, precision="fp32", min_agreement=0.9)
    assert result.passed and not result.files[0].is_pruned and result.files[0].pruning.sizes[0].meets_budget


def test_a_rare_class_is_not_given_away_to_meet_an_average():
    metric = onnxpress.load(KEPT / "format-2/classifier")._opened.processor.for_pruning().metric

    def answers(labels):
        return [Answer(np.eye(2)[label], Sample()) for label in labels]

    expected = answers([1] * 10 + [0] * 990)
    assert lost_classes(metric, expected, answers([1] * 4 + [0] * 996), 0.98) == ["4 of 10"]
    assert lost_classes(metric, expected, answers([1] * 9 + [0] * 980 + [1] * 11), 0.98) == []


@pytest.mark.skipif(bool(why_unavailable()), reason="the fused engine cannot run here")
@pytest.mark.parametrize(
    ("failed", "is_retried"), [("on perturbed samples", True), ("each class by itself", True), ("2 x 13", False)]
)
def test_a_larger_size_is_tried_when_only_the_engine_misses_the_budget(tmp_path, monkeypatch, failed, is_retried):
    verdicts, verdict = [], Evaluator.verdict

    def failing_the_first_engine(*args, **keywords):
        verdicts.append(own := verdict(*args, **keywords))
        return replace(own, checks=(*own.checks, Check(failed, False))) if len(verdicts) == 2 else own

    monkeypatch.setattr(Evaluator, "verdict", failing_the_first_engine)
    folder = with_spare_parts(tmp_path / "m", "BertForSequenceClassification")
    result = onnxpress.build(folder, tmp_path / "a", data=texts(1100), prune=True, min_agreement=0.93)
    assert result.passed and any("This is plan 2" in note for note in result.files[0].notes) == is_retried
    assert onnxpress.load(result.bundle).engine == ("fused" if is_retried else "onnxruntime")
