import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from onnxpress import results
from onnxpress.bundle.card import write_card
from onnxpress.rewrites.padding import REWRITE as PADDING
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.tasks import TASKS

FIDELITY = results.Fidelity(28.2, "cosine", 0.9992, 0.99, 78)
SPEEDS = (results.Speed("one at a time", 5.0, 20.0, 4.0),)
FILE = results.FileReport("int8", "onnx/model.onnx", 23_000_000, True, FIDELITY, (), SPEEDS, ())
SAMPLES = results.SampleReport("built-in", 70, 78, 3)
RESULT = results.BuildResult(Path("out"), "a/b", "fill-mask", "cpu", True, 92_000_000, (FILE,), (), (), SAMPLES, ())


@pytest.fixture
def card(tmp_path):
    def write(revision=None, given=(), **changes):
        write_card(tmp_path, replace(RESULT, **changes), revision, *given)
        _, front_matter, body = re.split("^---\n", (tmp_path / "README.md").read_text(encoding="utf-8"), flags=re.M)
        return yaml.safe_load(front_matter), body

    return write


def test_only_a_hub_model_is_named_as_the_base(card):
    local = {"library_name": "onnx", "tags": ["onnx", "onnxpress", "int8"], "pipeline_tag": "fill-mask"}
    assert card()[0] == local
    assert card("abc123")[0] == local | {"base_model": "a/b", "base_model_relation": "quantized"}


@pytest.mark.parametrize("task", [task.name for task in TASKS])
def test_every_task_has_a_snippet(card, task):
    metadata, body = card(task=task)
    snippet = ast.unparse(ast.parse(re.search("```python\n(.*?)```", body, re.DOTALL)[1]))
    assert "onnxpress.load('path/to/bundle')" in snippet
    assert hasattr(results.Prediction(), re.search(r"prediction\.(\w+)", snippet)[1])
    assert metadata.get("pipeline_tag") == (
        None if task == "tensors" else "feature-extraction" if task.endswith("-embedding") else task
    )


def test_the_snippet_loads_a_file_that_fell_short_only_by_name(card):
    failed = replace(FILE, passed=False)
    assert 'load("path/to/bundle", precision="int8")' in card(files=(failed,))[1]
    exact = replace(FILE, precision="fp32", path="onnx/exact.onnx")
    body = card(given=(None, TextSettings(8)), files=(failed, exact), task="feature-extraction")[1]
    assert 'load("path/to/bundle")' in body
    assert '"path/to/bundle/onnx/exact.onnx"' in body


def test_the_table_says_where_its_figures_came_from(card):
    body = card()[1]
    assert "| int8 | `onnx/model.onnx` | 23.0 MB | 28.2 dB, 3.9% error | 0.9992 (needs 0.99) | 5.0 ms, 4.0x |" in body
    for part in ("built-in samples", "the machine that built", "onnxpress verify"):
        assert part in body


def test_a_shortfall_is_not_hidden(card):
    body = card(passed=False, files=(replace(FILE, passed=False),))[1]
    assert "It fell short" in body
    assert "int8 (fell short)" in body


@pytest.mark.parametrize("count", [0, 36])
def test_zeros_at_padding_are_mentioned_only_where_they_occur(card, count):
    body = card(rewrites=(results.RewriteReport(PADDING.name, count, id=PADDING.id),))[1]
    assert ("zero at padded positions" in body) == bool(count)


def test_nothing_of_the_users_data_is_published(card):
    checks = (results.Check("private input", False, note="private text"),)
    metadata, body = card(
        bundle=Path("private/bundle"),
        samples=replace(SAMPLES, origin="private.csv"),
        notes=("Skipped 'private text'.",),
        checks=checks,
        files=(replace(FILE, checks=checks, notes=("private",)),),
    )
    assert "private" not in f"{metadata}{body}"
    assert "the builder's own samples" in body


@pytest.mark.parametrize(
    "name",
    ["<b>x</b> [a](https://example.invalid) ![a](b)", "a | b \\| c", "`` <i> `", 'x"\n---\nlicense: mit\n# y', "yes"],
)
def test_hostile_names_stay_text(card, name):
    def tags_with(text):
        file = replace(FILE, precision=text, path=text, fidelity=replace(FIDELITY, measure=text))
        metadata, body = card(text, source=text, files=(file,))
        assert metadata["base_model"] == metadata["tags"][-1] == text
        html = MarkdownIt("commonmark").enable("table").render(body)
        assert "4.0x</td>\n</tr>" in html
        return [tag for tag in re.findall(r"<(\w+)", html) if tag != "code"]

    assert tags_with(name) == tags_with("plain")


def test_characters_that_yaml_and_utf8_refuse_are_spelled_out(card):
    metadata, body = card("abc123", source="a\ud800\x85")
    assert metadata["base_model"] == r"a\ud800\x85"
    assert r"a\ud800" in body


def test_a_bundle_that_was_not_checked_says_so(card):
    body = card(passed=None, files=(replace(FILE, passed=None, fidelity=None, speeds=()),))[1]
    assert "It was not checked" in body
    assert "| int8 | `onnx/model.onnx` | 23.0 MB | not checked | not checked |" in body
    assert "fell short" not in body
    assert "measured on" not in body


def test_the_licence_is_given_or_said_to_be_unknown(card):
    assert "licence is unknown" in card()[1]
    licence = {"license": "other", "license_name": 'x"\n---\n<b>'}
    metadata, body = card(given=(licence,))
    assert metadata.items() >= licence.items()
    assert 'licence as `x" --- <b>`' in body


def test_snippets_suit_the_target_and_the_model(card):
    plain = ({}, TextSettings(8, mask_token="<mask>"))
    metadata, body = card(given=plain, target="web")
    assert metadata["library_name"] == "transformers.js"
    assert "transformers.js" in metadata["tags"]
    assert 'pipeline("fill-mask"' in body
    assert "[MASK]" not in body
    assert "import openvino" in card(given=plain, target="portable")[1]
    assert 'provider="webgpu"' in card(given=plain, target="gpu")[1]
    prefixed = card(given=({}, TextSettings(8, prefix="query: ")), target="web")[1]
    assert "Tokenizer" not in prefixed
    assert "pipeline(" not in prefixed
