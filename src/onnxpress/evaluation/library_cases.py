"""The raw inputs on which a bundle is compared with the model's own library. They are built-in, never the user's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

from onnxpress.call import Call, Feature
from onnxpress.data.built_in import built_in_samples
from onnxpress.export.source import Library
from onnxpress.runtime.media.audio import Recording, open_audio
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Kind, Sample

_SHORT_INPUTS, _NEW_TOKENS, _MOST_PROMPTS = 3, 6, 4
_TURNED_RIGHT = 6  # the EXIF orientation of a photograph that a phone took upright


@dataclass(frozen=True)
class Case:
    name: str
    samples: Sequence[Sample]
    call: Call
    why_not: str = ""  # if it cannot be run


def library_cases(library: Library, processor: Processor, longest: int, scratch: Path) -> Iterator[Case]:
    """Yield the cases to compare, with up to about `longest` tokens each. Image files are written into `scratch`."""
    kind, text = processor.task.kind, processor.text_settings
    pool = [sample for sample in built_in_samples(kind).samples if not processor.has_other_alphabet(sample)]
    # Two libraries draw different random numbers, so only greedy decoding can be compared.
    alone = Call(batch_size=1, max_new_tokens=_NEW_TOKENS, temperature=0) if processor.generates else Call(batch_size=1)

    def suited(samples: Sequence[Sample]) -> list[Sample]:
        return [processor.suited(library.suited(sample)) for sample in samples]

    short = pool[:_SHORT_INPUTS]
    if text is not None and kind.is_text:
        short = [_fitted(sample, processor, text.max_length // 2) for sample in short]
    short = [_one_chunk(sample, processor) if kind is Kind.AUDIO else sample for sample in suited(short)]
    yield Case("short inputs, one at a time", short, alone)
    yield Case("short inputs in a batch", short, dataclasses.replace(alone, batch_size=len(short)))
    yield from (Case(name, short, call) for name, call in library.further_calls.items())
    if (length := library.generated_length) is not None:
        why_not = f"generating up to {length:,} tokens would take too long" if length > longest // 4 else ""
        prompt = [_fitted(short[0], processor, length // 2)] if kind is Kind.TEXT else short[:1]
        yield Case("the model's own length", prompt, dataclasses.replace(alone, max_new_tokens=None), why_not)
    if kind is Kind.IMAGE:
        yield Case("turned, grey and palette images", suited(_other_image_files(pool[0], scratch)), alone)
    if text is None or not kind.is_text:
        return
    if library.reads_long:
        words = itertools.cycle(word for sample in pool for word in (sample.text_pair or sample.text or "").split())
        limit = library.max_length or text.max_length
        long = " ".join(itertools.islice(words, limit + 8 if limit <= longest else longest // 4))
        samples = suited([Sample(pool[0].text, long) if kind is Kind.PAIR else Sample(long)])
        is_uncut = library.max_length is None and processor.is_truncated(samples[0])
        why_not = f"the model names no length limit, and the bundle cuts texts at {text.max_length:,} tokens"
        yield Case("a long input", samples, alone, why_not if is_uncut else "")
    if kind is Kind.TEXT and Feature.PAIRS in processor.features and library.takes_pairs:
        yield Case("a pair of texts", [Sample(short[0].text, short[1].text)], alone)
    for number, name in enumerate([name for name, prompt in text.prompts.items() if prompt][:_MOST_PROMPTS], 1):
        yield Case(f"named prompt {number}", short[:1], dataclasses.replace(alone, prompt_name=name))
    if processor.generates and text.chat_template:
        chat = dataclasses.replace(alone, chat=True)
        yield Case("a chat message", [Sample("Hello.")], chat)
        if text.control_tokens:
            yield Case("a control token in a message", [Sample(f"Is {text.control_tokens[-1]} a word?")], chat)


def _other_image_files(sample: Sample, folder: Path) -> list[Sample]:
    """Save a photograph with an EXIF rotation, in grey and with a palette, which loaders may treat differently."""
    photo, turned = open_image(sample.image or ""), Image.Exif()
    turned[ExifTags.Base.Orientation] = _TURNED_RIGHT
    photo.save(folder / "turned.jpg", exif=turned)
    photo.convert("L").save(folder / "grey.png")
    photo.convert("P").save(folder / "palette.png")
    return [Sample(image=path) for path in sorted(folder.iterdir())]


def _fitted(sample: Sample, processor: Processor, most: int) -> Sample:
    """Halve the sample's texts until it has at most `most` tokens."""

    def halved(text: str | None) -> str | None:
        return text and text[: max(len(text) // 2, 1)].strip()

    while len(sample.text or "") > 1 and next(processor.batches([sample])).feed["input_ids"].shape[1] > most:
        sample = Sample(halved(sample.text), halved(sample.text_pair))
    return sample


def _one_chunk(sample: Sample, processor: Processor) -> Sample:
    while processor.is_truncated(sample):
        sound = open_audio(sample.audio or "")
        sample = Sample(audio=Recording(sound.waveform[: len(sound.waveform) // 2], sound.rate))
    return sample
