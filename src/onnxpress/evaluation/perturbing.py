"""Perturb samples, which may come from a model's training set, into ones that it cannot have been trained on.

A model is more confident on its training data, so an error that would flip a fresh prediction goes unnoticed there.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from onnxpress.runtime.media.audio import Recording, open_audio
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Sample

# The share of a text's words, an image's area or a recording's length to remove. At this share, pruned sentiment
# models agree with the original about as often on perturbed training sentences as on fresh ones.
_REMOVED_SHARE = 0.1
_LARGEST_SIDE = 1024  # pixels; perturbed images are held in memory


def perturbed(samples: Sequence[Sample]) -> list[Sample]:
    """Return an unlabelled, perturbed copy of each sample. Raw arrays are skipped, as no valid change is known."""
    random = np.random.default_rng(0)
    return [_perturbed(sample, random) for sample in samples if sample.feed is None]


def _perturbed(sample: Sample, random: np.random.Generator) -> Sample:
    if sample.image is not None:
        return Sample(image=_cropped(open_image(sample.image), random))
    if sample.audio is not None:
        sound = open_audio(sample.audio)
        start = int(random.uniform(0, _REMOVED_SHARE) * len(sound.waveform))
        kept = sound.waveform[start : start + max(round((1 - _REMOVED_SHARE) * len(sound.waveform)), 1)]
        return Sample(audio=Recording(kept, sound.rate))
    if sample.text_pair is None:
        return Sample(_with_words_dropped(sample.text or "", random), is_query=sample.is_query)
    return Sample(sample.text, _with_words_dropped(sample.text_pair, random))


def _with_words_dropped(text: str, random: np.random.Generator) -> str:
    """Drop random words from `text`, or random characters if it has no spaces."""
    units, joint = (text.split(), " ") if " " in text.strip() else (list(text), "")
    return joint.join(unit for unit in units if random.random() >= _REMOVED_SHARE) or text


def _cropped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    margin = 1 - (1 - _REMOVED_SHARE) ** 0.5
    left, top = random.uniform(0, margin, 2)
    borders = (left * image.width, top * image.height, (margin - left) * image.width, (margin - top) * image.height)
    return ImageOps.crop(image, (int(borders[0]), int(borders[1]), int(borders[2]), int(borders[3])))
