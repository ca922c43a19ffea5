import base64
import hashlib
import io
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnxpress import results
from onnxpress.bundle.layer_chart import layer_bars
from onnxpress.bundle.report import write_report
from onnxpress.evaluation.evaluator import MovedSample
from onnxpress.results import Check, Label, Prediction, RewriteReport, Span, WeightReport
from onnxpress.runtime.sample import Sample

HOSTILE = '"></title></style><script>go()</script><img src="https://example.invalid/x" onerror=go()>'
FIDELITY = results.Fidelity(28.2, "cosine", 0.9992, 0.99, 78)
SPEEDS = (results.Speed("one at a time", 5.0, 20.0, 4.0),)
FILE = results.FileReport("int8", "onnx/model.onnx", 23_000_000, True, FIDELITY, (), SPEEDS, ())
SAMPLES = results.SampleReport("built-in", 70, 78, 3)
RESULT = results.BuildResult(Path("out"), "model", "fill-mask", "cpu", True, 92_000_000, (FILE,), (), (), SAMPLES, ())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.attributes, self.sections, self._section = html, set(), [], {}, None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs
        self._section = dict(attrs).get("id", self._section)

    def handle_data(self, data):
        if self._section:
            self.sections[self._section] = re.sub(r"\s+", " ", self.sections.get(self._section, "") + data)

    def values(self, attribute):
        return [value for name, value in self.attributes if name == attribute]


@pytest.fixture
def report(tmp_path):
    def write(result=RESULT, moved=(), command="onnxpress build model"):
        write_report(tmp_path, result, command, {file.precision: moved for file in result.files})
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def with_file(**changes):
    file = replace(FILE, **changes)
    return replace(RESULT, passed=file.passed, files=(file,))


def moved_image(image):
    return [MovedSample(Sample(image=image), 9.0, Prediction(score=1.0), Prediction(score=2.0))]


def test_the_verdict_comes_first(report):
    sections = report(with_file(notes=("A note.",))).sections
    assert " ".join(sections) == "verdict samples measurements layers moved changes checks notes command"
    assert sections["verdict"].split()[0] == "Passed"


def test_a_shortfall_names_the_budget_the_check_and_the_layers(report):
    checks = (Check("at most 9 MB", False, note="it takes 23 MB"),)
    result = with_file(passed=False, fidelity=replace(FIDELITY, agreement=0.98996), checks=checks, to_blame=("fc.7",))
    verdict = report(replace(result, checks=(Check("2 x 13", False, 31.0),))).sections["verdict"]
    assert verdict.strip().startswith("Fell short")
    for part in ("cosine is 0.98996 and needs 0.99", "fc.7", "at most 9 MB", "it takes 23 MB", "2 x 13"):
        assert part in verdict


def test_a_check_that_was_not_run_is_not_passed(report):
    sections = report(replace(RESULT, checks=(Check("1 x 1", None, note="too short"),))).sections
    assert "0 of 1 checks passed; 1 could not be run" in sections["verdict"]
    assert "not run" in sections["checks"]
    assert "passed" not in sections["checks"]


def test_measurements_hold_every_precision_and_the_score(report):
    score = results.Score("accuracy", 0.91, 0.9, (0.88, 0.94), (0.87, 0.93), (-0.02, 0.001), 200)
    files = (FILE, replace(FILE, precision="int4", fidelity=replace(FIDELITY, score=score)))
    text = report(replace(RESULT, files=files)).sections["measurements"]
    for part in ("int8", "int4", "92.0 MB", "25%", "20.0 ms", "28.2 dB", "0.880 to 0.940", "-0.020 to 0.001"):
        assert part in text


def test_what_was_left_says_why(report):
    result = with_file(weights=(WeightReport("head", (2, 8), "float32", "too small"),))
    rewrites = (RewriteReport("GELU", 0, 6, "outputs moved", backed_off=True), RewriteReport("norms", 0))
    text = report(replace(result, rewrites=rewrites)).sections["changes"]
    for part in ("backed off", "outputs moved", "Nothing matched: norms", "left in float32: too small", "head"):
        assert part in text


def test_the_worst_layers_have_the_longest_bars(report):
    weights = tuple(WeightReport(f"layer.{i}", (8, 8), "int8", db=34.0 if i == 10 else 40.0) for i in range(300))
    bars = layer_bars(weights[::-1])
    assert [bar.name for bar in bars] == [weight.name for weight in weights]
    assert (bars[10].share, bars[10].marked, bars[299].share) == (1, True, pytest.approx(0.5, abs=0.01))
    assert "layer.299" in report(with_file(weights=weights)).sections["layers"]


def test_empty_lists_are_explained(report):
    sections = report().sections
    assert "No error by layer" in sections["layers"]
    assert "Nothing was rewritten" in sections["changes"]
    assert "No checks were run" in report(replace(RESULT, files=())).sections["verdict"]


@pytest.mark.parametrize(
    ("sample", "prediction", "shown"),
    [
        (Sample("a"), Prediction(labels=(Label("joy", 0.75),)), "joy 0.7500"),
        (Sample("a"), Prediction(spans=(Span("Ada", 0, 3, 0.5, "PER"),) * 8), "and 2 more"),
        (Sample("a"), Prediction(spans=()), "nothing found"),
        (Sample("a", "b"), Prediction(score=0.0), "0.0000"),
        (Sample("word " * 9999), Prediction(vector=(0.25,) * 384), "384 numbers"),
        (Sample(feed={"x": np.zeros((1, 3))}), Prediction(outputs={"y": [[1.5, 2]] * 999}), "y: [1.5, 2, 1.5"),
    ],
)
def test_every_kind_of_prediction_is_shown_briefly(report, sample, prediction, shown):
    text = report(moved=[MovedSample(sample, 20.0, prediction, prediction)]).sections["moved"]
    assert text.count(shown) == 2
    assert len(text) < 800


def test_the_users_sample_goes_by_its_row_and_its_answers_by_their_scores(report):
    sample = Sample("secret", "secret", Image.new("RGB", (8, 8)), label="secret", row="line 7")
    before = Prediction((Label("secret", 0.75),), (Span("secret", 0, 6, 0.5),), text="secret", outputs={"y": [7373]})
    moved = [MovedSample(sample, 20.0, before, replace(before, labels=(Label("secret too", 0.5),)))]
    page = report(replace(RESULT, samples=replace(SAMPLES, origin="own"), notes=("secret",)), moved)
    assert "line 7 0.7500 0.5000 20.0 dB changed" in page.sections["moved"]
    assert not re.search("secret|7373|<img", page.html)


def test_an_image_is_embedded_small_and_nothing_is_fetched(report):
    image = Image.new("RGB", (800, 400))
    page = report(moved=moved_image(image))
    (source,) = page.values("src")
    assert Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/jpeg;base64,")))).size == (160, 80)
    assert image.size == (800, 400)
    assert not re.search(r"://|href|url\(|@import|<script", page.html)


def test_a_vanished_image_does_not_lose_the_report(report, tmp_path):
    assert "can no longer be read" in report(moved=moved_image(tmp_path / "gone.png")).sections["moved"]


def test_the_policy_allows_the_style_sheet_and_no_other(report):
    page = report()
    style = re.search("<style>(.*)</style>", page.html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert page.values("content")[0].startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert not page.values("style")


def test_hostile_text_stays_text(report):
    def page_of(text):
        checks, weights = (Check(text, False, 1.0, text),), (WeightReport(text, (1,), text, text, 9.0),)
        fidelity, speeds = replace(FIDELITY, measure=text, agreement=0.5), (replace(SPEEDS[0], workload=text),)
        file = results.FileReport(text, text, 1, False, fidelity, checks, speeds, weights, (text,), (text,))
        rewrites, samples = (RewriteReport(text, 1, 2, text), RewriteReport(text, 0)), SAMPLES
        result = results.BuildResult(
            Path(text), text, text, text, False, 1, (file,), rewrites, checks, samples, (text,)
        )
        answer = Prediction((Label(text, 1),), (Span(text, 0, 1, 1, text),), outputs={text: [text]})
        sample = Sample(text, text, feed={text: np.zeros(1)}, label=text)
        return report(result, [MovedSample(sample, 1.0, answer, answer)], text)

    plain, hostile = page_of("plain"), page_of(f"{HOSTILE} \ud800\x00\u202e")
    assert hostile.tags == plain.tags
    assert [name for name, _ in hostile.attributes] == [name for name, _ in plain.attributes]
    del hostile.sections["samples"]  # it has only our own words
    assert all(rf"{HOSTILE} \ud800\x00\u202e" in text for text in hostile.sections.values())


@pytest.mark.parametrize(
    "changes", [{"target": "web"}, {"target": "gpu"}, {"passed": None}, {"input_limits": ("x is at most 9",)}]
)
def test_the_verdict_shows_commands_without_backticks(report, changes):
    page = report(replace(RESULT, **changes))
    assert "`" not in page.sections["verdict"]
    assert re.search("<kbd>(load|onnxpress (verify|bench)[^<]*)</kbd>", page.html)


def test_a_remark_keeps_the_users_backticks_and_markup_as_text(report):
    name = f"`a` {HOSTILE}"
    page = report(replace(RESULT, input_limits=(name,)))
    assert name in page.sections["verdict"] and "script" not in page.tags
