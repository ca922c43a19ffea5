"""Load a bundle as a web developer would: `pipeline(task, name)` in Transformers.js, with no options."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxpress.results import Check
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.sample import Sample
from onnxpress.web.engines import pipeline_name
from onnxpress.web.harness import Harness, PageError
from onnxpress.web.runtime import TRANSFORMERS_JS_VERSION

PIPELINE_CHECK = f"Transformers.js {TRANSFORMERS_JS_VERSION} pipeline"


def check_pipeline(
    harness: Harness, files: Mapping[str, Path], processor: Processor, samples: Sequence[Sample]
) -> list[Check]:
    """Load the bundle as a pipeline and call it on the first sample. `files` maps bundle paths to files on disk."""
    task, first = pipeline_name(processor.task.name), samples[0] if samples else Sample()
    if task is None:
        return [Check(PIPELINE_CHECK, None, note=f"it has none for the task {processor.task.name}")]
    image = {"sample.png": first.image} if isinstance(first.image, Path) else {}
    folder = harness.share({**files, **image})
    with contextlib.closing(harness.open("pipeline.js")) as tab:
        try:
            tab.call("load", task, folder)
            if not samples:
                return [Check(PIPELINE_CHECK, True, note=f'pipeline("{task}", name) loads')]
            tab.call("call", first.text, first.text_pair, f"/models/{folder}/sample.png" if image else None)
            checks = [Check(PIPELINE_CHECK, True, note=f'pipeline("{task}", name) loads and answers')]
            if isinstance(processor, TextProcessor):
                tokenizer = processor.tokenizer.tokenizer
                texts = [text for sample in samples for text in (sample.text, sample.text_pair) if text]
                ours = [tokenizer.encode(text) for text in texts]
                theirs = tab.call("tokenize", texts)
                # On its own, Transformers.js cuts a long text differently. check_page_tokens covers those.
                same = [a.ids == b for a, b in zip(ours, theirs, strict=True) if not a.overflowing]
                checks.append(_tokenizer_check(same))
        except PageError as error:
            return [Check(PIPELINE_CHECK, False, note=f'pipeline("{task}", name): {error}')]
    return checks


def _tokenizer_check(same: Sequence[bool]) -> Check:
    if not same:
        return Check("Transformers.js tokenizer", None, note="every stored text is too long for the model")
    why = "" if all(same) else f"it makes other tokens than Python of {same.count(False)} of them"
    return Check(f"Transformers.js tokenizer on {len(same)} texts", all(same), note=why)
