"""What "Passed" may rest on."""

import time

import numpy as np
import onnx
import pytest
import torch
from tiny_models import command, feeds, random_chain, save_bert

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


class Idler(torch.nn.Linear):
    """It waits as a thread does that another program has put off its core."""

    def forward(self, x):
        time.sleep(0.05 if not torch.compiler.is_exporting() and type(self).waits else 0)
        type(self).threads.add(torch.get_num_threads())
        return super().forward(x)


def test_time_spent_waiting_is_not_counted_and_timing_takes_one_thread(tmp_path):
    Idler.waits, Idler.threads, seen = False, set(), {}

    def progress(stage, done):
        stage = stage.partition(": ")[2]
        Idler.waits, Idler.threads = stage.startswith("Timing"), seen.setdefault(stage, set())

    before = torch.get_num_threads()
    options = {"example_inputs": torch.zeros(2, 8), "precision": "fp32", "samples": 4, "progress": progress}
    result = onnxpress.build(Idler(8, 8), tmp_path / "out", threads=3, **options)
    assert result.files[0].speeds[0].original_milliseconds < 25
    assert (seen["Running the original"], seen["Timing fp32"], torch.get_num_threads()) == ({3}, {1}, before)


@pytest.mark.parametrize(("precision", "least"), [("int8", 12_288), ("fp32,int8", 49_152), ("auto", 6_144)])
def test_an_impossible_size_is_refused_before_anything_is_tuned(tmp_path, precision, least):
    source, stages = random_chain(tmp_path / "m.onnx"), []
    options = {"data": DATA, "precision": precision, "progress": lambda stage, done: stages.append(stage)}
    with pytest.raises(onnxpress.OnnxpressError, match="weights alone take"):
        onnxpress.build(source, tmp_path / "out", max_size=least - 1, **options)
    assert stages[-1].endswith("Exporting") and not (tmp_path / "out").exists()
    assert onnxpress.build(source, tmp_path / "out", max_size=least + 5000, min_agreement=0.5, **options).passed


@pytest.mark.parametrize("options", [{"target": "web"}, {"target": "portable"}, {"target": "cpu"}], ids=str)
def test_a_rows_answer_does_not_depend_on_its_batch(tmp_path, options):
    model = save_bert(tmp_path / "m", "BertForSequenceClassification")
    onnxpress.build(model, tmp_path / "out", samples=8, min_agreement=0, **options)
    random, loaded = np.random.default_rng(0), onnxpress.load(tmp_path / "out")
    texts = [" ".join(random.choice(list("abcdef"), random.integers(2, 40))) for _ in range(300)]
    alone, together = ([item.labels[0].score for item in loaded(texts, batch_size=size)] for size in (1, 32))
    np.testing.assert_allclose(together, alone, atol=1e-6)


def test_a_detector_of_named_objects_is_refused_as_an_unsupported_task(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Owlv2ForObjectDetection"], "text_config": {}}')
    with pytest.raises(onnxpress.OnnxpressError, match="zero-shot-object-detection, is not supported"):
        onnxpress.build(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax", "Relu"])
@pytest.mark.parametrize("declared", [[], None])
@pytest.mark.parametrize("convert", ["quantize", "optimize", "build"])
def test_an_old_file_whose_output_declares_no_shape(tmp_path, last, declared, convert):
    import onnxruntime

    helper, weight = onnx.helper, np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float32)
    nodes = [helper.make_node("Squeeze", ["x"], ["rows"]), helper.make_node("MatMul", ["rows", "w"], ["z"])]
    nodes.append(helper.make_node(last, ["z"], ["y"], **({} if last == "Relu" else {"axis": 0})))
    ports = [[helper.make_tensor_value_info(name, 1, shape)] for name, shape in (("x", ["n", 3, 64]), ("y", declared))]
    graph = helper.make_graph(nodes, "g", *ports, [onnx.numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7), tmp_path / "m.onnx")
    if convert == "build":
        assert onnxpress.build(tmp_path / "m.onnx", tmp_path / "b", precision="fp32").passed
    else:
        getattr(onnxpress, convert)(tmp_path / "m.onnx", tmp_path / "o.onnx")
    written = tmp_path / ("b/onnx/model.onnx" if convert == "build" else "o.onnx")
    feed = {"x": np.random.default_rng(1).normal(size=(2, 3, 64)).astype(np.float32)}
    expected, found = (
        onnxruntime.InferenceSession(path).run(["y"], feed)[0] for path in (tmp_path / "m.onnx", written)
    )
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
