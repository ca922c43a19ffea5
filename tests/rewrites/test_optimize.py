"""`optimize`, on files as other tools write them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from rewrite_kit import RAGGED, encoder, graph, norm, run

import onnxpress
from onnxpress.compression import rewriting
from onnxpress.graph.edit import kind
from onnxpress.rewrites import REWRITES, attention, padding, row_pruning
from onnxpress.rewrites.rewrite import Outcome, Rewrite

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
TEXT_SIZES = {"vocab_size": 50, "max_position_embeddings": 520}
# By model type: the head, and the rest of the configuration.
MODELS = {
    "bert": ("SequenceClassification", TEXT_SIZES | {"intermediate_size": 32}),
    "roberta": ("SequenceClassification", TEXT_SIZES | {"intermediate_size": 32}),
    "distilbert": ("SequenceClassification", TEXT_SIZES | {"hidden_dim": 32}),
    "vit": ("ImageClassification", {"intermediate_size": 32, "image_size": 16, "patch_size": 4}),
    "gpt2": ("CausalLM", TEXT_SIZES | {"use_cache": False}),
    "qwen3": (
        "CausalLM",
        TEXT_SIZES | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8, "use_cache": False},
    ),
}
FIRST_DYNAMO_OPSET = 18
TWO_OUTPUTS = ("float[B,S,8] h, float[B,8] y", "y = Gather<axis=1>(h, $0)")


def export(path, model_type, implementation, opset):
    import torch
    import transformers

    head, sizes = MODELS[model_type]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **sizes)
    inner = getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=implementation)
    feed = {name: torch.from_numpy(array) for name, array in RAGGED.items()}
    axes = {0: "batch", 1: "tokens"}
    if model_type == "vit":
        feed, axes = {"pixel_values": torch.randn(2, 3, 16, 16)}, {0: "batch"}

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *inputs):
            return self.inner(**dict(zip(feed, inputs, strict=True))).logits

    options = {"dynamo": False, "dynamic_axes": dict.fromkeys(feed, axes)}
    if opset >= FIRST_DYNAMO_OPSET:
        options = {"dynamo": True, "optimize": True, "dynamic_shapes": ((axes,) * len(feed),), "verbose": False}
    arguments = tuple(feed.values())
    torch.onnx.export(
        Logits().eval(), arguments, path, input_names=[*feed], output_names=["logits"], opset_version=opset, **options
    )


def optimized(tmp_path, proto=None, **options):
    if proto is not None:
        onnx.save(proto, tmp_path / "in.onnx")
    result = onnxpress.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", **options)
    assert result.passed
    return result, onnx.load(tmp_path / "out.onnx")


def report(result, module):
    return next(item for item in result.rewrites if item.id == module.REWRITE.id)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "implementation", "opset"),
    [
        ("bert", "eager", 14),
        ("roberta", "sdpa", 14),
        ("distilbert", "sdpa", 17),
        ("vit", "eager", 17),
        ("gpt2", "eager", 17),
        ("qwen3", "sdpa", 14),
        ("bert", "sdpa", 18),
        ("distilbert", "sdpa", 23),
    ],
)
def test_what_torch_exports(tmp_path, model_type, implementation, opset):
    export(tmp_path / "in.onnx", model_type, implementation, opset)
    result, _ = optimized(tmp_path, drop_padding=MODELS[model_type][0] == "CausalLM")  # its logits are per token
    assert not any(item.backed_off for item in result.rewrites)
    assert report(result, attention).count == 2
    assert model_type == "vit" or 0 < report(result, padding).count == report(result, padding).candidates
    assert report(result, row_pruning).count == (4 if "Classification" in MODELS[model_type][0] else 0)


def test_a_softmax_from_before_opset_13(tmp_path):
    body = """
        p = MatMul(x, @w(8,8))  q = Reshape(p, $[0,0,2,4])  v = Transpose<perm=[0,2,1,3]>(q)
        k = Transpose<perm=[0,2,3,1]>(q)  s = MatMul(v, k)  soft = Softmax<axis=3>(s)  y = MatMul(soft, v)
    """
    result, _ = optimized(tmp_path, graph("float[B,S,8] x", "float[B,2,S,4] y", body, opset=11))
    assert report(result, attention).count == 1


def test_a_file_that_onnx_runtime_fused(tmp_path):
    onnx.save(encoder("float[B,S,8] y", norm("h", "y", "fused")), tmp_path / "plain.onnx")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "in.onnx")
    ort.InferenceSession(tmp_path / "plain.onnx", options)
    assert any(node.domain == "com.microsoft" for node in onnx.load(tmp_path / "in.onnx").graph.node)
    result, _ = optimized(tmp_path)
    assert not any(item.backed_off for item in result.rewrites)


def wrong(model, context):
    next(node for node in model.graph if kind(node) == "Tanh").op_type = "Sigmoid"
    return Outcome(1)


def unloadable(model, context):
    next(node for node in model.graph if kind(node) == "Tanh").op_type = "Unheard"
    return Outcome(1)


def failing(model, context):
    wrong(model, context)
    raise KeyError("half way")


@pytest.mark.parametrize(
    ("apply", "reason"), [(wrong, "broke the check"), (unloadable, "loading"), (failing, "half way")]
)
def test_a_faulty_rewrite_is_backed_off_and_reported(tmp_path, monkeypatch, apply, reason):
    monkeypatch.setattr(rewriting, "REWRITES", (*REWRITES[:4], Rewrite("faulty", "faulty", apply), *REWRITES[4:]))
    result, _ = optimized(tmp_path, encoder(*TWO_OUTPUTS), drop_padding=True)
    [backed_off] = [item for item in result.rewrites if item.backed_off]
    assert (backed_off.name, backed_off.count) == ("faulty", 0)
    assert reason in backed_off.reason
    assert report(result, padding).count


def test_dropping_an_output_lets_more_go(tmp_path):
    assert not report(optimized(tmp_path, encoder(*TWO_OUTPUTS))[0], row_pruning).count
    result, written = optimized(tmp_path, outputs="y")
    assert [item.name for item in written.graph.output] == ["y"]
    assert report(result, row_pruning).count


@pytest.mark.parametrize("outputs", ["nothing", ["y", "nothing"], []])
def test_an_unknown_output_is_refused(tmp_path, outputs):
    with pytest.raises(onnxpress.OnnxpressError, match="h, y"):
        optimized(tmp_path, encoder(*TWO_OUTPUTS), outputs=outputs)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("options", [{}, {"keep_padding": True}, {"drop_padding": True}], ids=str)
def test_answers_at_padding_are_dropped_only_on_request(tmp_path, options):
    proto, padded = encoder(*TWO_OUTPUTS), RAGGED["attention_mask"] == 0
    _, written = optimized(tmp_path, proto, **options)
    expected = run(proto, RAGGED)["h"][padded] * ("drop_padding" not in options)
    np.testing.assert_allclose(run(written, RAGGED)["h"][padded], expected, atol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("opset", [13, 18])
def test_ports_and_metadata_are_kept(tmp_path, target, opset):
    inputs = "int32[rows,columns] input_ids, int32[rows,columns] attention_mask, float[?,3] unread"
    proto = encoder("float[rows,columns,8] h, float[rows,width] y", TWO_OUTPUTS[1], inputs)
    proto.opset_import[0].version, proto.doc_string, proto.model_version = opset, "A model.", 7
    proto.graph.input[0].doc_string, proto.graph.output[1].doc_string = "The ids.", "The first token."
    onnx.helper.set_model_props(proto, {"labels": "no,yes"})
    result, written = optimized(tmp_path, proto, target=target, drop_padding=True)
    assert report(result, padding).count
    assert (written.graph.input, written.graph.output) == (proto.graph.input, proto.graph.output)
    assert {item.key: item.value for item in written.metadata_props}["labels"] == "no,yes"
    assert (written.doc_string, written.model_version) == ("A model.", 7)
    assert bool(result.notes) == (opset == 13)


def test_a_model_that_needs_real_inputs_is_checked_on_them(tmp_path):
    proto = graph("float[N] x", "float[7,11] y", "r = Reshape(x, $[7,11])  y = Relu(r)")
    onnx.save(proto, tmp_path / "in.onnx")
    unchecked = onnxpress.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert not unchecked.passed
    assert "--data" in unchecked.notes[-1]
    assert optimized(tmp_path, data=[{"x": np.ones(77, np.float32)}])[0].checks[-1].passed
