"""Outputs, tasks, what tracing gets wrong, and the caller's module."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import torch
import transformers
from tiny_models import save_image_processor

import onnxpress
from onnxpress import OnnxpressError

X = torch.randn(1, 6, 8, generator=torch.Generator().manual_seed(0))
Pair = collections.namedtuple("Pair", ["start", "end"])


@dataclasses.dataclass
class Scores:
    loss: None
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda y: y, ("output",)),
        (lambda y: (y, None, [-y]), ("output_0", "output_2_0")),
        (lambda y: {"a": y, "b": {"c": -y}, "text": "x"}, ("a", "b_c")),
        (lambda y: Pair(y, -y), ("start", "end")),
        (lambda y: Scores(None, y), ("logits",)),
        (lambda y: transformers.modeling_outputs.SequenceClassifierOutput(logits=y), ("logits",)),
    ],
)
def test_outputs_of_any_form_get_names(opened, wrap, pack, names):
    assert opened(wrap(lambda net, x: pack(net.linear(x))), X).outputs == names


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        (lambda net, x: (x + 1, x + 2), {"output_names": "a"}, "returns 2"),
        (lambda net, x: x + 1, {"output_names": "x"}, "an input and of an output"),
        (lambda net, x: "x", {}, "returns no tensor"),
        (lambda net, x: net.linear.weight * 2, {}, "none of its inputs"),
        (lambda net, x: torch.nn.functional.dropout(x), {}, "another output each time"),
        (lambda net, x: x + 1, {"task": "text-classification"}, "needs --tokenizer"),
        (lambda net, x: x + 1, {"init": {"a": 1}}, "made already"),
        (lambda net, x: x + 1, {"pooling": "cls"}, "its own pooling"),
    ],
)
def test_refusals(opened, wrap, forward, options, message):
    with pytest.raises(OnnxpressError, match=message):
        opened(wrap(forward), X, **options)


def frozen(net, x):
    return net.linear(x) / int(x.shape[1])


def by_value(net, x):
    return net.linear(x) if x.sum() > 0 else x + 1


class Unsupported:
    def forward(self, x):  # torch records only the lines of functions with this name
        return torch.special.zeta(self.linear(x).abs() + 2, 1.0)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (frozen, r"froze sequence_length \(axis 1 of x\)"),
        (by_value, "a tensor's values"),
        (Unsupported.forward, "zeta"),
    ],
)
def test_a_failed_export_points_at_the_users_line(wrap, tmp_path, forward, message):
    with pytest.raises(OnnxpressError, match=message) as caught:
        onnxpress.build(wrap(forward), tmp_path / "out", example_inputs=X)
    assert f"test_export.py:{forward.__code__.co_firstlineno + 1} (`return " in str(caught.value)
    assert not list(tmp_path.iterdir())


def rare_length(net, x):
    return net.linear(x) * (2 if x.shape[1] == 77 else 1)


def large_batch(net, x):
    return net.linear(x) * (2 if x.shape[0] > 100 else 1)


def one_row(net, x):
    return net.linear(x) * (2 if x.shape[0] == 1 else 1)


@pytest.mark.parametrize(
    ("forward", "name", "blame"),
    [(rare_length, "2 x 77", "test_export.py:{}"), (large_batch, "101 x 6", "<= 100"), (one_row, "1 x 6", "never 1")],
)
def test_a_branch_on_a_shape_fails_a_check_that_names_it(wrap, tmp_path, forward, name, blame):
    result = onnxpress.build(wrap(forward), tmp_path / "out", example_inputs=X, precision="fp32")
    failed = next(check for check in result.checks if check.passed is False)
    assert not result.passed
    assert failed.name == name and blame.format(forward.__code__.co_firstlineno + 1) in failed.note


def long_rows(net, x):
    return net.linear(x[:, :5000] if x.shape[1] > 5000 else x)[:, -1]


def many_rows(net, x):
    return net.linear(x) * (2 if x.shape[0] > 9000 else 1)


def many_tokens(net, x):
    return net.linear(x) * (2 if x.shape[0] * x.shape[1] > 60_000 else 1)


@pytest.mark.parametrize(
    ("forward", "within", "beyond"),
    [(long_rows, (1, 5000), (1, 5001)), (many_rows, (9000, 2), (9001, 2)), (many_tokens, (200, 300), (200, 301))],
)
def test_a_branch_that_is_too_far_to_check_becomes_a_limit(wrap, tmp_path, forward, within, beyond):
    module = wrap(forward)
    result = onnxpress.build(module, tmp_path / "out", example_inputs=X, precision="fp32")
    assert (
        result.passed
        and len(result.input_limits) == 1
        and "checked only where" in (tmp_path / "out/README.md").read_text()
    )
    model, x = onnxpress.load(tmp_path / "out"), torch.randn(*within, 8)
    (found,) = model({"x": x.numpy()})[0].outputs.values()
    np.testing.assert_allclose(found, module(x).detach(), atol=1e-5)
    with pytest.raises(onnxpress.OnnxpressError, match="checked only where"):
        model({"x": np.zeros((*beyond, 8))})


def test_a_branch_that_hardly_shows_at_its_threshold_fails(wrap, tmp_path):
    def forward(net, x):
        return net.linear(x[:, :1500] if x.shape[1] > 1000 else x).mean(1)

    assert onnxpress.build(wrap(forward), tmp_path / "out", example_inputs=X, precision="fp32").passed is False


def test_an_assertion_on_a_tensor_does_not_stop_the_export(wrap, tmp_path):
    def forward(net, x):
        torch._check_tensor_all(x == x)
        return net.linear(x)

    assert onnxpress.build(wrap(forward), tmp_path / "out", example_inputs=X, precision="fp32").passed


def test_the_callers_module_is_left_as_it_was(wrap, bert, tmp_path):
    def forward(net, ids, mask):
        net.calls += 1
        return net.norm(net.encoder(ids, mask).last_hidden_state[:, 0, :8])

    encoder = transformers.AutoModel.from_pretrained(bert)
    module = wrap(forward, encoder=encoder, norm=torch.nn.BatchNorm1d(8), calls=0, lock=threading.Lock()).bfloat16()
    module.train().encoder.embeddings.eval().requires_grad_(False)

    def state():
        tensors = module.state_dict(keep_vars=True).values()
        return (
            [part.training for part in module.modules()],
            [(item.dtype, item.requires_grad, item.data_ptr(), item.tolist()) for item in tensors],
            (encoder.config.to_dict(), encoder.config._attn_implementation, module.calls),
            (torch.get_rng_state().tolist(), torch.backends.mha.get_fastpath_enabled()),
        )

    before, tokenizer = state(), transformers.AutoTokenizer.from_pretrained(bert)
    result = onnxpress.build(
        module, tmp_path, task="feature-extraction", tokenizer=tokenizer, precision="fp32", samples=8
    )
    assert state() == before
    assert result.passed and {rewrite.name: rewrite.count for rewrite in result.rewrites}["attention"] == 2
    assert len(onnxpress.run(tmp_path, "a good film " * 40)[0].vector) == 8


def test_token_outputs_under_torchs_own_mask(wrap, tmp_path):
    def forward(net, x, ignore_mask):
        hidden = net.encoder(x, src_key_padding_mask=ignore_mask)
        return {"tokens": net.linear(hidden), "first": hidden[:, 0]}

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = wrap(forward, encoder=torch.nn.TransformerEncoder(layer, 1))
    data = [
        {"x": torch.randn(2, 9, 8).bfloat16(), "ignore_mask": torch.arange(9) > torch.tensor([[n], [3]])}
        for n in range(9)
    ]
    result = onnxpress.build(module, tmp_path, example_inputs=data[4], data=data, outputs="tokens", precision="fp32")
    assert result.passed and all(check.passed for check in result.checks)
    assert onnxpress.verify(tmp_path).passed
    assert onnxpress.verify(module, tmp_path, example_inputs=data[4], min_agreement=0.99999).passed
    assert list(onnxpress.run(tmp_path, {"x": X, "ignore_mask": np.zeros((1, 6))})[0].outputs) == ["tokens"]


def test_an_image_classifier(opened, tmp_path):
    save_image_processor(tmp_path)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 32), torch.nn.Flatten())
    source = opened(module, task="image-classification", preprocessor=tmp_path, labels=("cat", "dog"))
    assert [(spec.name, spec.shape) for spec in source.inputs] == [("pixel_values", ("batch_size", 3, 32, 32))]
    assert source.outputs == ("logits",) and source.processor.labels == ("cat", "dog")


@pytest.mark.parametrize(
    ("forward", "rows", "message"),
    [
        (lambda net, ids: net.table(ids).mean(1), 20, "tokenizer has 84 tokens"),
        (lambda net, ids: net.table(ids), 100, "logits with 2 axes"),
        (lambda net, ids, place: net.table(ids)[:, place], 100, "needs place"),
        (lambda net, ids: (net.table(ids).mean(1), ids + 1), 100, "--output-names"),
        (lambda net, ids: net.table(ids).view(-1, 72), 100, "free batch size and length"),
    ],
)
def test_a_module_that_does_not_fit_its_task(opened, wrap, bert, forward, rows, message):
    with pytest.raises(OnnxpressError, match=message):
        opened(wrap(forward, table=torch.nn.Embedding(rows, 8)), task="text-classification", tokenizer=bert)


def test_a_recurrent_layer_keeps_its_length_free(wrap, tmp_path):
    module = wrap(lambda net, x: net.linear(net.rnn(x)[0]), rnn=torch.nn.LSTM(8, 8, batch_first=True))
    result = onnxpress.build(module, tmp_path, example_inputs=X, precision="fp32")
    assert result.passed and all(check.passed for check in result.checks)
    assert "2 x 512" in [check.name for check in result.checks]
