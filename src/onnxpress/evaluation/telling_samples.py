"""Vary samples to expose differences in two models' prompts, chat templates or length limits."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxpress.runtime.processors.chat import conversation
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Kind, Sample

_LONG_SAMPLES = 8
_LONGEST = 4096  # tokens; running longer texts through two models takes too long


@dataclass(frozen=True)
class Variation:
    description: str
    for_reference: Sequence[Sample]
    for_candidate: Sequence[Sample]
    why_not: str = ""  # if it cannot be run


def variations(reference: Processor, candidate: Processor, samples: Sequence[Sample]) -> Iterator[Variation]:
    theirs, ours = reference.text_settings, candidate.text_settings
    if theirs is None or ours is None or not reference.task.kind.is_text:
        return
    for name, their_prompt in theirs.prompts.items():
        if their_prompt != ours.prompts.get(name, ours.prefix) and (their_prompt or name in ours.prompts):
            prompts = (their_prompt, ours.prompts.get(name))
            left, right = ([dataclasses.replace(sample, prompt=prompt) for sample in samples] for prompt in prompts)
            yield Variation(f"with the prompt {name}", left, right)
    if reference.generates and theirs.chat_template and ours.chat_template not in (None, theirs.chat_template):
        chats = [dataclasses.replace(sample, messages=conversation(sample.text or "", None)) for sample in samples]
        yield Variation("as chat messages", chats, chats)
    # Per-token tasks process a long text in full, and a decoder refuses it, so neither truncates.
    cuts = not reference.task.reads_offsets and reference.task.name != "text-generation"
    if cuts and (theirs.max_length, theirs.truncate_left) != (ours.max_length, ours.truncate_left):
        shorter = min(theirs.max_length, ours.max_length)
        long = _long_samples(samples, 2 * shorter, reference.task.kind)
        why_not = (
            f"the limits differ, and texts of over {shorter:,} tokens take too long" if shorter > _LONGEST // 2 else ""
        )
        yield Variation("joined into long texts", long, long, why_not)


def _long_samples(samples: Sequence[Sample], words: int, kind: Kind) -> list[Sample]:
    field = "text_pair" if kind is Kind.PAIR else "text"
    stream = itertools.cycle([word for sample in samples for word in (getattr(sample, field) or "").split()] or ["a"])
    texts = (" ".join(itertools.islice(stream, words)) for _ in itertools.count())
    return [
        Sample(sample.text, text) if kind is Kind.PAIR else Sample(text, continuation=sample.continuation)
        for sample, text in zip(samples[:_LONG_SAMPLES], texts, strict=False)
    ]
