"""Check that a bundle's demo page tokenizes as Python does, including texts and pairs that must be truncated."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Check
from onnxpress.runtime.manifest import SCRIPTS
from onnxpress.runtime.processors.generation import DecoderProcessor
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.processors.tokenization import POOLING_MASK, valid_text
from onnxpress.runtime.processors.windows import WindowedProcessor
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tasks.zero_shot_classification import EntailmentProcessor
from onnxpress.runtime.tasks.zero_shot_image_classification import ZeroShotProcessor
from onnxpress.runtime.tensors import Tensors
from onnxpress.web.engines import pipeline_name
from onnxpress.web.harness import Harness, PageError, Tab
from onnxpress.web.runtime import PAGES

PAGE_CHECK = "the demo page's tokens"
_SCRIPT = f"{SCRIPTS}/tokens.js"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", POOLING_MASK)
_PASSAGE = "The ferry left Malmö at 7:45, and nobody (not even Zoë) knew why it turned back. Wasn't the sea calm?"


def check_page_tokens(
    harness: Harness, files: Mapping[str, Path], processor: Processor, stored: Sequence[Sample]
) -> list[Check]:
    """Compare the page's tokens with Python's, if it takes text. `files` maps paths in the bundle to files on disk."""
    settings = processor.text_settings
    takes_text = processor.task.kind.is_text or isinstance(processor, ZeroShotProcessor)
    if settings is None or not takes_text or pipeline_name(processor.task.name) is None:
        return []
    if _SCRIPT not in files or not files[_SCRIPT].is_file():
        return [Check(PAGE_CHECK, None, note=f"the bundle has no {_SCRIPT}; build it again")]
    if files[_SCRIPT].read_bytes().splitlines() != (PAGES / _SCRIPT).read_bytes().splitlines():
        note = f"{_SCRIPT} is not this version's, and code that comes with a bundle is not run"
        return [Check(PAGE_CHECK, None, note=note)]
    cases = _cases(processor, settings.max_length)
    if isinstance(processor, TextProcessor):
        cases |= {
            f"{case} with the prompt {name!r}": dataclasses.replace(sample, prompt=prompt)
            for name, prompt in settings.prompts.items()
            for case, sample in cases.items()
        }
    cases |= {f"stored text {number}": sample for number, sample in enumerate(stored, 1) if sample.text}
    with contextlib.closing(harness.open("tokens.js")) as tab:
        try:
            tab.call("load", harness.share(files))
            wrong = [name for name, sample in cases.items() if not _agrees(tab, processor, sample)]
        except PageError as error:
            return [Check(PAGE_CHECK, False, note=str(error))]
    note = f"they differ from Python's for {', '.join(wrong)}" if wrong else ""
    return [Check(f"{PAGE_CHECK} on {len(cases)} short and long inputs", not wrong, note=note)]


def _cases(processor: Processor, limit: int) -> dict[str, Sample]:
    """Make short and overlong inputs. A word is at least one token, so over `limit` words is always too long."""
    short, third, long, longer = (
        " ".join(itertools.islice(itertools.cycle(_PASSAGE.split()), start, start + words))
        for start, words in enumerate((3, limit // 3 + 1, limit + 1, limit + 9))
    )
    if processor.task.kind is not Kind.PAIR:
        return {"a short text": Sample(short), "a middling text": Sample(third), "a long text": Sample(long)}
    return {
        "a short pair": Sample(short, short),
        "a long first text": Sample(long, short),
        "a long second text": Sample(short, long),
        "a middling first text": Sample(third, long),
        "a long pair whose first text is longer": Sample(longer, long),
        "a long pair whose second text is longer": Sample(long, longer),
    }


def _agrees(tab: Tab, processor: Processor, sample: Sample) -> bool:
    text = sample.text or ""
    if isinstance(processor, ZeroShotProcessor):  # a second label, so that one of them is padded
        expected, actual = processor.dummy_feed(1, (text, "a")), tab.call("feed", "label", [[text], ["a"]])
    elif isinstance(processor, EntailmentProcessor):
        expected = next(processor.batches([Sample(text, candidates=("a",))])).feed
        actual = tab.call("feed", "hypothesis", [[text, "a"]])
    elif isinstance(processor, DecoderProcessor):
        actual = tab.call("feed", "prompt", [[text]])
        try:
            prompt = processor.sample(text, Call(chat=bool(processor.tokenizer.settings.chat_template)))  # as the page
        except OnnxpressError:
            return "refusal" in json.loads(actual)
        expected = next(processor.batches([prompt], 1)).feed
    else:
        pair = sample.text_pair if processor.task.kind is Kind.PAIR else None
        sample = Sample(text, pair, prompt=sample.prompt)
        if isinstance(processor, WindowedProcessor) and processor.is_truncated(sample):
            return _windows_agree(tab, processor, sample)
        expected = next(processor.batches([sample], 1)).feed
        actual = tab.call("feed", "tokenize", [[text, pair, sample.prompt]])
    return _same(actual, expected)


def _windows_agree(tab: Tab, processor: WindowedProcessor, sample: Sample) -> bool:
    first = valid_text(sample.text or "")
    text, question = (first, None) if sample.text_pair is None else (valid_text(sample.text_pair), first)
    expected = processor.tokenizer.pad(processor.tokenizer.plain.windows(text, question).rows)
    return _same(tab.call("feed", "windows", [[text, question]]), expected)


def _same(actual: str, expected: Tensors) -> bool:
    feed = json.loads(actual)
    return all(feed.get(name) == expected[name].tolist() for name in _INPUTS if name in expected)
