"""The steps that Python and the demo page each implement, held to one file of cases that were worked out apart."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from released_bundles import assert_same

from onnxpress.results import Span
from onnxpress.runtime.media.audio import Recording
from onnxpress.runtime.processors.chunks import split_at_pauses
from onnxpress.runtime.tasks.object_detection import WholeImageTransform
from onnxpress.runtime.tasks.question_answering import best_span
from onnxpress.runtime.tasks.scoring import ACTIVATIONS
from onnxpress.runtime.tasks.token_classification import _entities, without_overlaps
from onnxpress.web.runtime import PAGES

CASES = json.loads(Path(__file__).with_name("golden_cases.json").read_bytes())


def overlapping(windows):
    kept = without_overlaps([[Span("x" * (end - start), start, end, p) for start, end, p in own] for own in windows])
    return [[span.start, span.end, span.score] for span in kept]


def chunk_starts(given):
    waveform = np.concatenate([np.full(count, level, np.float32) for level, count in given["runs"]])
    return [start for start, _ in split_at_pauses([Recording(waveform, given["rate"])], given["seconds"])]


PYTHON = {
    "entities": _entities,
    "overlapping entities": overlapping,
    "best span": lambda given: best_span(np.array(given["starts"]), np.array(given["ends"]), given["longest"]),
    "activation": lambda given: ACTIVATIONS[given[0]](np.array(given[1])).tolist(),
    "chunk starts": chunk_starts,
    "whole image size": lambda given: WholeImageTransform(given).encode(Image.new("RGB", given["image"])).shape[:0:-1],
}
PAGE = """async ([folder, name, given]) => {
    const scripts = ["spans", "windows", "scores", "chunks", "encoders"];
    const js = Object.assign({}, ...(await Promise.all(scripts.map((own) => import(`/models/${folder}/${own}.js`)))));
    const places = (items) => items.map((_, at) => ({ start: at, end: at }));
    return {
        "entities": (tags) => js.entities(places(tags), tags.map((label) => ({ label, share: 1 })), [...tags.keys()])
            .map(({ label, start, end }) => [label, start, end]),
        "overlapping entities": (windows) => js
            .joinEntities(windows.map((own) => own.map(([start, end, score]) => ({ start, end, score }))))
            .map(({ start, end, score }) => [start, end, score]),
        "best span": ({ starts, ends, longest }) => Object.values(js.bestAnswer(places(starts), longest, starts, ends)),
        "activation": ([activation, logits]) => js.ACTIVATIONS[activation](logits),
        "chunk starts": ({ runs, rate, seconds }) => {
            const waveform = Float32Array.from(runs.flatMap(([level, count]) => Array(count).fill(level)));
            return Array.from(js.splitAtPauses(waveform, rate, seconds), ({ start }) => start);
        },
        "whole image size": (settings) => {
            const size = js.wholeImageSize(settings, { width: settings.image[0], height: settings.image[1] });
            return [size.width, size.height];
        },
    }[name](given);
}"""


@pytest.mark.parametrize("name", CASES)
def test_python(name):
    for case in CASES[name]:
        assert_same(PYTHON[name](case["given"]), case["expected"], 1e-6)


@pytest.mark.usefixtures("browser_at_hand")
def test_the_page(harness, page):
    folder = harness.share({path.name: path for path in (PAGES / "demo").glob("*.js")})
    for name, cases in CASES.items():
        for case in cases:
            assert_same(page.evaluate(PAGE, [folder, name, case["given"]]), case["expected"], 1e-6)
