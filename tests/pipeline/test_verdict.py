"""What "Passed" may rest on."""

import numpy as np
import onnx
import pytest
import torch
from tiny_models import command, feeds, random_chain

import onnxpress
from onnxpress.evaluation.checks import Trial
from onnxpress.evaluation.evaluator import _holding_at_long_positions
from onnxpress.results import Check

DATA = feeds(np.random.default_rng(0).standard_normal((16, 64)))


def test_random_inputs_pass_no_lossy_file(tmp_path, capsys):
    source = random_chain(tmp_path / "m.onnx")
    result = onnxpress.build(source, tmp_path / "out", precision="fp32,int8,fp16")
    assert ([file.passed for file in result.files], result.passed) == ([True, None, None], None)
    for words in (["build", source, "-o", tmp_path / "b"], ["verify", source, tmp_path / "b"]):
        done = command(capsys, *words)
        assert done.status == 1 and "NOT CHECKED" in done.out and "give --data" in done.out
    assert onnxpress.verify(source, tmp_path / "b", data=DATA).passed is True
    assert onnxpress.verify(tmp_path / "out", data=DATA).passed is True
    assert onnxpress.build(source, tmp_path / "c", precision="auto").files[0].precision == "fp32"


@pytest.mark.parametrize(
    ("options", "passed", "verdict"),
    [
        ({"data": DATA}, True, "Passed"),
        ({}, None, "NOT CHECKED"),
        ({"verify": False}, None, "NOT CHECKED"),
        ({"min_agreement": 1, "search_seconds": 0}, False, "FELL SHORT"),
    ],
)
def test_a_bundle_alone_keeps_the_verdict_of_its_build(tmp_path, capsys, options, passed, verdict):
    bundle = tmp_path / "out"
    assert onnxpress.build(random_chain(tmp_path / "m.onnx"), bundle, **options).passed is passed
    assert onnxpress.verify(bundle).passed is passed
    done = command(capsys, "verify", bundle)
    assert done.status == (0 if passed else 1) and verdict in done.out
    (bundle / "config.json").write_text("{}")
    assert onnxpress.verify(bundle).passed is False


class Segments(torch.nn.Module):
    """A token sees only those that have its own number in the mask."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix = torch.nn.Embedding(30, 16), torch.nn.Linear(16, 48)

    def forward(self, ids, mask):
        q, k, v = self.mix(self.table(ids)).chunk(3, -1)
        seen = (mask[:, :, None] == mask[:, None]) & (mask[:, None] > 0)
        return (q @ k.transpose(1, 2)).masked_fill(~seen, -1e4).softmax(-1) @ v


@pytest.mark.parametrize("drop_padding", [False, True])
def test_a_module_is_checked_on_its_own_example(tmp_path, drop_padding):
    example = {"ids": torch.arange(14).view(2, 7), "mask": torch.tensor([[1, 1, 2, 2, 3, 3, 3], [1, 2, 2, 2, 0, 0, 0]])}
    result = onnxpress.build(Segments(), tmp_path, example_inputs=example, precision="fp32", drop_padding=drop_padding)
    assert result.passed and not any(report.backed_off for report in result.rewrites)
    assert {"the example inputs", "mask with numbered segments"} <= {check.name for check in result.checks}
    expected = Segments()(**example).detach().numpy()
    actual = np.array(
        onnxpress.run(tmp_path, {name: value.numpy() for name, value in example.items()})[0].outputs["output"]
    )
    counted = example["mask"].numpy() > 0 if drop_padding else ...
    np.testing.assert_allclose(actual[counted], expected[counted], atol=1e-4)


def test_far_positions_are_tried_where_a_graph_takes_them(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]> g (int64[B,S] position_ids) => (float[B,S] y)
        { p = Cast<to=1>(position_ids) y = Cos(p) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    checks = onnxpress.optimize(tmp_path / "m.onnx", tmp_path / "o.onnx").checks
    assert next(check for check in checks if check.name == "positions from 7,000").passed


@pytest.mark.parametrize(("short", "long", "passed"), [(50, 8, False), (50, 25, True), (14, 8, True)])
def test_a_file_fails_if_it_falls_apart_only_at_long_positions(short, long, passed):
    trials = [Trial(name, {}, {"y": np.ones(99)}, is_long=name == "long") for name in ("short", "long")]
    checks = _holding_at_long_positions(trials, [Check("short", True, short), Check("long", True, long)])
    assert [check.passed for check in checks] == [True, passed]
