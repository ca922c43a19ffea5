"""Which nodes become programs. The original graph in ONNX Runtime gives the expected answers."""

import dataclasses

import numpy as np
import onnx
import own_attention as own
import pytest
import torch
from rewrite_kit import CAUSAL, HIDE, RAGGED, decoder, encoder, floats, grouped, rewritten, run, text_feed

from onnxpress.compression import hadamard
from onnxpress.compression.finishing import finished
from onnxpress.compression.fusing.writing import why_not_fusable, write_fused
from onnxpress.evaluation.checks import output_db
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.edit import Builder
from onnxpress.graph.layers import linear_at
from onnxpress.graph.layout import to_bytes
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.graph.writing import draft, write
from onnxpress.precisions import FP32, INT8
from onnxpress.quantization.plan import Choice
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import find_weights
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.engine import FusedEngine
from onnxpress.runtime.fused.sizes import MOST_REACH
from onnxpress.targets import CPU, WEB

SETTINGS = Settings(INT8, CPU)
TOKENS = ("float[B,S,8] y", "y = Identity(h)")
WHERE = f"  bias = Where(seen, $0.0, ${HIDE})"
FEEDS = [RAGGED, text_feed("1"), text_feed("1" * 150, "1" * 9 + "0" * 141, "0" * 100 + "1" * 50)]


@pytest.fixture(autouse=True)
def _tiny_weights_count(monkeypatch):
    monkeypatch.setattr("onnxpress.quantization.sites.MIN_VALUES", 64)


def fused(result, folder, schemes=("int8",), feeds=FEEDS, db=22, **by_name):
    """The programs, once the engine has given the original's answers. The weights take `schemes` in turn."""
    weights = find_weights(result.model)
    plan = {weight.name: Choice(schemes[number % len(schemes)]) for number, weight in enumerate(weights)}
    plan |= {name: Choice(None) for name in plan if name == hadamard.MIXER}
    plan |= {name: Choice(scheme) for name, scheme in by_name.items()}
    write(file := draft(finished(result.model, SETTINGS, plan)[0], folder / "model.onnx"))
    fusing = write_fused(result.model, SETTINGS, plan, file.files)
    assert fusing.layers == fusing.all_layers, fusing.why_not
    engine = FusedEngine(file.path, 2)
    for feed in feeds:
        assert output_db(run(result.original, feed)["y"], engine(feed)["y"], feed) > db
    return [part for part in p.from_json(fusing.files[0].read_bytes()).parts if isinstance(part, p.Program)]


def attentions(programs):
    return [item for program in programs for item in program.operations if isinstance(item, p.Attention)]


@pytest.mark.parametrize(
    ("bias", "reach"),
    [
        ("far = Abs(distance)  near = Less(far, $20)  seen = And(near, keys)" + WHERE, (19, 19)),
        (CAUSAL, (MOST_REACH, 0)),
        (
            CAUSAL.replace("seen = And(earlier,", "near = Less(distance, $40)  b = And(earlier, near)  seen = And(b,"),
            (39, 0),
        ),
        # None of these is a plain window, so each must stay a bias.
        ("far = Abs(distance)  other = Equal(far, $3)  near = Not(other)  seen = And(near, keys)" + WHERE, ()),
        (
            f"far = Abs(distance)  near = Less(far, $5)  b = Where(near, $0.0, $-3.0)  bias = Where(keys, b, ${HIDE})",
            (),
        ),
        (
            "far = Abs(distance)  near = Less(far, $5)  sink = Equal(positions, $0)"
            "  b = Or(near, sink)  seen = And(b, keys)" + WHERE,
            (),
        ),
    ],
)
def test_a_window_needs_no_bias_and_anything_else_keeps_it(tmp_path, bias, reach):
    programs = fused(rewritten(encoder(*TOKENS, bias=bias)), tmp_path)
    assert {(item.reach, bool(item.bias)) for item in attentions(programs)} == {(reach, not reach)}


@pytest.mark.parametrize("keep_padding", [False, True])
def test_grouped_heads(tmp_path, keep_padding):
    programs = fused(
        rewritten(decoder(grouped(2)), keep_padding=keep_padding), tmp_path, feeds=FEEDS[1:2] if keep_padding else FEEDS
    )
    assert all(item.heads == 2 * item.key_heads for item in attentions(programs))


def test_an_operator_that_no_kernel_has_stays_in_onnx_runtime(tmp_path):
    assert len(fused(rewritten(encoder(*TOKENS)), tmp_path)) == 1
    assert len(fused(rewritten(encoder(*TOKENS, between="h1b = LeakyRelu(h1a)")), tmp_path)) == 2


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("pooled", [False, True])
def test_a_users_own_module_with_raised_and_rotated_layers(tmp_path, pooled):
    torch.manual_seed(0)
    blocks = [own.Encoder(True, norm_first=False), own.Encoder(False, norm_first=True), own.Multihead(False, False)]
    blocks[0].encoder.layers[0].linear1, blocks[0].encoder.layers[0].linear2 = (
        torch.nn.Linear(own.WIDTH, 128),
        torch.nn.Linear(128, own.WIDTH),
    )
    inputs = [InputSpec(name, np.dtype(np.int64), (BATCH, LENGTH)) for name in ("input_ids", "attention_mask")]
    runner = TorchRunner(own.Stack(blocks, pooled), inputs, ["y"])
    exported = runner.export({spec.name: np.ones((3, 7), np.int64) for spec in inputs}, 21).graph
    result = rewritten(onnx.load_from_string(to_bytes(exported)))
    wide = next(layer for node in result.model.graph if (layer := linear_at(node)) and layer.weight.shape[0] == 128)
    hadamard.mix(Builder(result.model), [wide])
    result.model.graph.sort()
    (program,) = fused(result, tmp_path, ("int8", "int8-weights", None))
    linears = [item for item in program.operations if isinstance(item, p.Linear)]
    assert len(linears) == len(result.nodes("MatMul")) and len({item.weights.dtype for item in linears}) == 3
    assert any(isinstance(item, p.Pick) for item in program.operations) == pooled


def test_other_files_get_no_programs():
    graph = rewritten(encoder(*TOKENS)).model
    others = [Settings(FP32, CPU), Settings(INT8, WEB), dataclasses.replace(SETTINGS, symmetric=False)]
    assert not why_not_fusable(graph, SETTINGS) and all(why_not_fusable(graph, settings) for settings in others)


@pytest.mark.parametrize("scheme", ["int8", "int8-weights", None])
def test_a_table_that_is_tied_to_a_fused_layer_is_stored_once(tmp_path, scheme):
    head = "columns = Transpose(table)  y = MatMul(h, columns)"
    original = encoder("float[B,S,V] y", head)
    table = next(tensor for tensor in original.graph.initializer if tensor.name == "table")
    table.CopyFrom(onnx.numpy_helper.from_array(floats(20_000, 8), "table"))
    fused(rewritten(original), tmp_path, ("int8",), db=15, table=scheme)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.fused*")) < 20_000


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_program_takes_and_gives_tokens_with_the_batch_second(tmp_path):
    class Unmasked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(own.VOCABULARY, own.WIDTH)
            self.first, self.second = (own.Encoder(False, norm_first=True).encoder for _ in range(2))

        def forward(self, inputs):
            x = self.first(self.embed(inputs["input_ids"]).transpose(0, 1))
            return (self.second(x.cumsum(0)).transpose(0, 1),)  # no kernel has CumSum

    torch.manual_seed(0)
    runner = TorchRunner(Unmasked(), [InputSpec("input_ids", np.dtype(np.int64), (BATCH, 7))], ["y"])
    exported = runner.export({"input_ids": np.ones((3, 7), np.int64)}, 21).graph
    feeds = [{"input_ids": np.random.default_rng(0).integers(own.VOCABULARY, size=(rows, 7))} for rows in (1, 3, 7)]
    first, second = fused(rewritten(onnx.load_from_string(to_bytes(exported))), tmp_path, feeds=feeds)
    assert any(port.is_batch_second for port in first.outputs)
    assert any(isinstance(item, p.Input) and item.is_batch_second for item in second.operations)
