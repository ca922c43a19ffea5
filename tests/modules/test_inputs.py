"""What is learnt of a module's inputs from one example, and that the inputs made up from it are valid."""

import numpy as np
import pytest
import torch
import transformers

from onnxpress import OnnxpressError
from onnxpress.evaluation.dummy_inputs import Case, feed_like, make_feed, unseen_cases
from onnxpress.evaluation.trials import source_trials
from onnxpress.export.source import Export
from onnxpress.runtime.padding import at_real_tokens

B, L = "batch_size", "sequence_length"


def ids(*shape):
    return torch.randint(2, 50, shape, generator=torch.Generator().manual_seed(0))


def shapes(source):
    return {spec.name: spec.shape for spec in source.inputs}


def takes_every_trial(source):
    trials = source_trials(source, Export(None), source.run)
    assert [trial.reason for trial in trials if trial.expected is None] == []
    assert all(np.isfinite(array).all() for trial in trials for array in trial.expected.values())
    return trials


def pooled(net, tokens, mask):
    return (net.table(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize(("batch", "length"), [(1, 9), (1, 8), (2, 2), (8, 8), (3, 48)])
def test_a_linker_from_any_one_example(opened, wrap, bert, batch, length):
    def forward(net, input_ids, attention_mask, spans, features, query_id):
        hidden = net.encoder(input_ids, attention_mask).last_hidden_state
        query_id.to(hidden.device)
        return hidden.gather(1, spans[:, :, None].expand(-1, -1, 8)).flatten(1) @ torch.ones(16, 8) + net.linear(
            features
        )

    example = {
        "query_id": torch.zeros(batch),
        "features": torch.randn(batch, 8),
        "spans": torch.tensor([[0, 1]] * batch),
        "attention_mask": torch.ones(batch, length, dtype=torch.int32),
        "input_ids": ids(batch, length).int(),
    }
    source = opened(wrap(forward, encoder=transformers.AutoModel.from_pretrained(bert)), example)
    assert shapes(source) == {"input_ids": (B, L), "attention_mask": (B, L), "spans": (B, 2), "features": (B, 8)}
    assert [spec.dtype for spec in source.inputs] == ["int32", "int32", "int64", "float32"]
    assert "never reads query_id" in source.notes[0]
    assert [trial.name for trial in takes_every_trial(source)[-2:]] == ["2 x 48, right padding", "the example inputs"]
    feed = make_feed(source.inputs, Case(64, 40, "holes"))
    assert np.take_along_axis(feed["attention_mask"], feed["spans"], 1).all()
    assert len(np.unique(feed["spans"])) > 20
    source.run(feed_like(source.inputs, feed, seed=1))


def test_two_lengths_that_are_equal_by_chance(opened, wrap, bert):
    def forward(net, query_ids, doc_ids, query_mask, doc_mask):
        return (net.encoder(query_ids, query_mask).pooler_output * net.encoder(doc_ids, doc_mask).pooler_output).sum(1)

    example = (ids(1, 6), ids(1, 6), torch.ones(1, 6).long(), torch.ones(1, 6).long())
    source = opened(wrap(forward, encoder=transformers.AutoModel.from_pretrained(bert)), example)
    found = shapes(source)
    assert found["query_ids"] == found["query_mask"] == (B, L)
    assert found["doc_ids"] == found["doc_mask"] == (B, "doc_ids_1")
    unseen = [trial.feed for trial in takes_every_trial(source) if trial.name != "the example inputs"]
    assert unseen and all(feed["query_ids"].shape != feed["doc_ids"].shape for feed in unseen)


def test_the_length_may_come_first(opened, wrap):
    def forward(net, src, src_key_padding_mask):
        return net.attention(src, src, src, key_padding_mask=src_key_padding_mask)[0]

    module = wrap(forward, attention=torch.nn.MultiheadAttention(8, 2))
    for batch in (1, 4):
        source = opened(module, (torch.randn(6, batch, 8), torch.zeros(batch, 6, dtype=bool)))
        assert shapes(source) == {"src": (L, B, 8), "src_key_padding_mask": (B, L)}
        takes_every_trial(source)


@pytest.mark.parametrize(
    ("example", "hidden", "padding"),
    [
        (torch.ones(1, 6), lambda mask: mask == 0, 0),
        (torch.tensor([[0, 0, 1, 1, 1, 1]]), lambda mask: mask == 0, 0),
        (torch.zeros(1, 6, dtype=bool), lambda mask: mask, 1),
        (torch.tensor([[1, 1, 0, 0, 0, 0]]).bool(), lambda mask: mask, 1),
        (torch.zeros(1, 6), lambda mask: mask, -10_000),
    ],
)
def test_a_mask_of_either_polarity(opened, wrap, example, hidden, padding):
    def forward(net, x, mask):
        return net.attention(x, x, x, key_padding_mask=hidden(mask))[0]

    module = wrap(forward, attention=torch.nn.MultiheadAttention(8, 2, batch_first=True))
    source = opened(module, (torch.randn(1, 6, 8), example), drop_padding=True)
    assert source.processor.paddings == {"mask": padding}
    full = next(trial for trial in takes_every_trial(source) if trial.name == "2 x 13")
    assert len(at_real_tokens(full.expected["output"], full.feed, source.processor.paddings)) == 26


def test_padding_that_is_told_by_its_id(opened, wrap):
    source = opened(wrap(lambda net, tokens: pooled(net, tokens, tokens != 1)), ids(1, 6), drop_padding=True)
    assert source.processor.paddings == {"tokens": 1}
    assert (make_feed(source.inputs, Case(5, 9, "right"))["tokens"] == 1).any()


def test_a_mask_that_hides_nothing_excuses_no_position(opened, wrap):
    module = wrap(lambda net, tokens, mask: net.table(tokens).softmax(1) + mask[..., None])
    assert opened(module, (ids(1, 6), torch.ones(1, 6)), drop_padding=True).processor.paddings == {}


def test_lengths_stay_within_what_the_module_takes(opened, wrap):
    def forward(net, tokens, kind):
        return net.convolution((net.table(tokens) + net.places[: tokens.shape[1]]).mT).amax(2) * net.places[kind]

    module = wrap(forward, convolution=torch.nn.Conv1d(8, 8, 5), places=torch.nn.Parameter(torch.randn(30, 8)))
    source = opened(module, (ids(2, 9), torch.tensor([20, 25])))
    takes_every_trial(source)
    lengths = [case.length for case in unseen_cases(source.inputs, 512)]
    assert (min(lengths), max(lengths)) == (5, 30)


def test_an_image_keeps_its_size_unless_it_is_stated_free(opened, wrap):
    module = wrap(lambda net, image: net.convolution(image).mean((2, 3)), convolution=torch.nn.Conv2d(3, 4, 3))
    assert shapes(opened(module, torch.randn(1, 3, 8, 8))) == {"image": (B, 3, 8, 8)}
    stated = {"image": {0: "n", 2: "height", 3: "width"}, "output": {0: "n"}}
    source = opened(module, torch.randn(1, 3, 8, 8), dynamic_axes=stated)
    assert shapes(source) == {"image": ("n", 3, "height", "width")}
    takes_every_trial(source)


def test_a_fixed_length_is_named_with_its_line(opened, wrap):
    module = wrap(lambda net, input_ids: net.table(input_ids).view(-1, 48))
    source = opened(module, ids(1, 6))
    assert shapes(source) == {"input_ids": (B, 6)}
    assert "Axis 1 of input_ids is fixed at 6" in source.notes[-1] and "test_inputs.py:" in source.notes[-1]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"y": [0]}, "the inputs are x"),
        ({"x": [2]}, "which has 2"),
        ({"x": [1]}, "takes it only at 8"),
        ({"x": {0: "n", 1: "n"}}, "differ in the example"),
        ({"x": 0}, "numbers of axes"),
        ("x:0", "is not JSON"),
    ],
)
def test_stated_axes_that_cannot_be(opened, wrap, axes, message):
    with pytest.raises(OnnxpressError, match=message):
        opened(wrap(lambda net, x: net.linear(x)), torch.randn(3, 8), dynamic_axes=axes)


def test_an_input_counts_as_read_by_its_shape_or_through_a_change_in_place(opened, wrap):
    def forward(net, x, sized, written, labels, flag):
        y = net.linear(x) * sized.shape[0]
        y[:, :1] += written
        (y - labels).square().mean()
        return y if flag else -y

    example = (torch.randn(3, 8), torch.ones(3), torch.ones(3, 1), torch.ones(3, 8), True)
    assert list(shapes(opened(wrap(forward), example))) == ["x", "sized", "written"]


def test_a_forward_that_takes_one_dict(opened, wrap):
    module = wrap(lambda net, batch: pooled(net, batch["tokens"], batch["mask"]))
    assert shapes(opened(module, {"tokens": ids(1, 6), "mask": torch.ones(1, 6)})) == {"tokens": (B, L), "mask": (B, L)}


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "needs --example-inputs"),
        ({"y": torch.ones(2, 8)}, "takes no y and needs x"),
        ((torch.ones(2, 8), torch.ones(2, 8)), "forward names 1"),
        (torch.ones(2, 7), r"x float32 \[2, 7\]\) at test_inputs.py:\d+"),
        (torch.ones(0, 8), "not empty"),
        ("nowhere.npz", "Cannot read nowhere.npz"),
    ],
)
def test_examples_that_do_not_fit(opened, wrap, example, message):
    with pytest.raises(OnnxpressError, match=message):
        opened(wrap(lambda net, x: net.linear(x)), example)
