from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from onnxpress.data.reading import read_samples
from onnxpress.errors import OnnxpressError
from onnxpress.runtime import sample as roles


def first(record, kind=roles.TEXTS, **columns):
    return read_samples([record], kind, columns, 1).samples[0]


@pytest.mark.parametrize(
    ("names", "kind", "columns", "expected"),
    [
        ([" TEXT ", "Text Pair"], roles.TEXTS_OR_PAIRS, {}, (" TEXT ", "Text Pair")),
        (["sentence2", "sentence1"], roles.TEXTS_OR_PAIRS, {}, ("sentence1", "sentence2")),
        (["content", "text"], roles.TEXTS, {}, ("text", None)),
        (["id", "document"], roles.TEXTS, {}, ("document", None)),
        (["context", "question"], roles.PAIRS, {}, ("question", "context")),
        (["text", "query"], roles.PAIRS, {}, ("query", "text")),
        (["text", "q"], roles.PAIRS, {"query": "q"}, ("q", "text")),
        (["a", "b", "text"], roles.PAIRS, {"Question": "B", "context": "a"}, ("b", "a")),
        (["text", "context"], roles.TEXTS, {"text_pair": ""}, ("text", None)),
        (["text", "context"], roles.TEXTS, {"text": "context"}, ("context", None)),
        (["text1", "text2"], roles.TEXTS_OR_PAIRS, {"text": "text1"}, ("text1", None)),
        (["tokens", "text"], roles.TEXTS, {}, ("text", None)),
    ],
)
def test_columns_get_their_roles(names, kind, columns, expected):
    sample = first({name: f"<{name}>" for name in names}, kind, **columns)
    assert (sample.text, sample.text_pair) == tuple(name and f"<{name}>" for name in expected)


@pytest.mark.parametrize(
    ("record", "kind", "columns", "message"),
    [
        ({"a": "x", "b": "y"}, roles.TEXTS, {}, "'a', 'b'. Pass --column text=NAME"),
        ({"review": "x", "content": "y"}, roles.TEXTS, {}, "More than one .* --column text=NAME"),
        ({"query": "x", "document": "y"}, roles.TEXTS, {}, "More than one .*'query', 'document'"),
        ({"text": "x", "context": "y"}, roles.TEXTS_OR_PAIRS, {}, "one text or a pair"),
        ({"text": "x"}, roles.PAIRS, {}, "--column text_pair=NAME"),
        ({"text": "x"}, roles.TEXTS, {"label": "stars"}, "no column 'stars'"),
        ({"text": "x"}, roles.TEXTS, {"txet": "text"}, "Unknown column role"),
        ({"text": "x"}, roles.TEXTS, {"text": "a", "query": "b"}, "both have the role"),
        ("x", roles.TEXTS, {"text": "a"}, "no named columns"),
        ("x", roles.PAIRS, {}, "text_pair"),
        ({"text": "x", "label": [1, 2]}, roles.TEXTS, {}, "--column label= for none"),
        ({"text": "x", "score": "high"}, roles.SIMILAR_TEXTS, {}, "not a number"),
        ({"text": "x", "score": "1,234"}, roles.SIMILAR_TEXTS, {}, r"1\.234 or 1234"),
        ({"tokens": ["a"], "tags": ["O", "O"]}, roles.TAGGED_TEXTS, {}, "1 tokens but 2 tags"),
        ({"tokens": "['a' ... 'z']"}, roles.TEXTS, {}, "not a complete list"),
    ],
)
def test_unclear_columns_and_values_get_a_way_out(record, kind, columns, message):
    with pytest.raises(OnnxpressError, match=message):
        first(record, kind, **columns)


@pytest.mark.parametrize("one", [1, 1.0, True, np.int64(1), np.float32(1), np.True_, " 1 ", "1.0"])
def test_labels_become_strings(one):
    assert first({"text": "a", "label_name": "good", "label": one}).label == "1"


def test_cells_are_read_as_spreadsheets_write_them(tmp_path):
    rows = "a;TRUE;0,5\nb;1,0;3,800\nc;#N/A;NA\nd;none;\N{MINUS SIGN}1\ne;007;\uff14\n"
    (tmp_path / "a.csv").write_text("text;label;score\n" + rows, encoding="utf-8")
    columns = roles.Columns(roles.Kind.TEXT, ("text", "label", "score"))
    found = [(sample.label, sample.score) for sample in read_samples(tmp_path / "a.csv", columns, {}, 9).samples]
    assert found == [("1", 0.5), ("1", 3.8), (None, None), ("none", -1), ("007", 4)]


@pytest.mark.parametrize("words", [["a", "b's"], np.array(["a", "b's"]), "a b's", '["a", "b\'s"]', "['a' \"b's\"]"])
def test_tokens_make_the_text(words):
    sample = first({"tokens": words, "ner_tags": [0, 3]}, roles.TAGGED_TEXTS)
    assert (sample.text, sample.tokens, sample.tags) == ("a b's", ("a", "b's"), ("0", "3"))


def test_empty_rows_are_counted_and_unclear_labels_are_left_out():
    rows = [{"class": 1, "target": 0}, {"text": " "}, {"text": float("nan")}, {"text": "a", "class": 1}]
    found = read_samples(rows, roles.TEXTS, {}, 9)
    assert (found.available, found.samples[0].label) == (1, None)
    assert "--column label=NAME" in found.notes[0]
    assert "Skipped 3 of 4 rows" in found.notes[2]


@pytest.mark.parametrize(
    "data",
    [
        [("a", "b")],
        (pair for pair in [["a", "b"]]),
        [namedtuple("Pair", "document query")("b", "a")],
        {"query": ["a"], "document": np.array(["b"])},
        {"query": "a", "document": "b"},
        type("Frame", (SimpleNamespace,), {"__getitem__": None})(
            columns=["query", "document"], itertuples=lambda **_: [("a", "b")]
        ),
    ],
)
def test_python_objects(data):
    found = read_samples(data, roles.PAIRS, {}, 9)
    assert [(sample.text, sample.text_pair) for sample in found.samples] == [("a", "b")]
    assert found.origin == "given in Python"


@pytest.mark.parametrize("kind", [roles.TEXTS, roles.PAIRS, roles.IMAGES, roles.SPEECH, roles.ARRAYS])
@pytest.mark.parametrize("data", [None, 3, b"text", [], {}, [object()], [("a", 1)], np.array("a")], ids=range(8))
def test_wrong_types_are_refused(data, kind):
    with pytest.raises(OnnxpressError, match="data"):
        read_samples(data, kind, {}, 1)


@pytest.mark.parametrize("limit", [0, -1, 1.5, "3", None, True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(OnnxpressError, match="--samples"):
        read_samples(["a"], roles.TEXTS, {}, limit)
