"""Collect the settings besides the weights that decide a model's answers, to report how two models differ."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxpress.export.sentence_folder import SentenceFolder, pooling_modes, read_sentence_folder
from onnxpress.json_files import read_settings
from onnxpress.results import Difference
from onnxpress.runtime.processors.generation import GeneratingProcessor
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.text import shortened

_IMAGE_AND_SOUND = ("size", "crop_size", "resample", "image_mean", "image_std", "do_normalize", "sampling_rate")
_SCORING = ("activation", "temperature")
_SHOWN = 80


@dataclass(frozen=True)
class ModelSettings:
    before: Mapping[str, object]  # settings that change the network's outputs, so that comparing outputs shows them
    after: Mapping[str, object]  # settings that change only the post-processing

    @classmethod
    def of(cls, processor: Processor, folder: Path) -> ModelSettings:
        """Read the settings from `processor`, and from the `folder` that it was opened from."""
        media = read_settings(folder / "preprocessor_config.json")
        before: dict[str, object] = {name: media[name] for name in _IMAGE_AND_SOUND if name in media}
        if processor.text_settings is not None:
            before |= _of_text(processor.text_settings, folder)
        if (sentence := read_sentence_folder(folder)) and not sentence.is_cross_encoder:
            before |= _of_pooling(sentence)
        return cls(before | {"labels": list(processor.labels)}, dict(_of_predictions(processor)))


def differences(reference: Mapping[str, object], candidate: Mapping[str, object]) -> tuple[Difference, ...]:
    return tuple(
        Difference(name, _shown(reference.get(name)), _shown(candidate.get(name)))
        for name in {**reference, **candidate}
        if reference.get(name) != candidate.get(name)
    )


def _of_text(text: TextSettings, folder: Path) -> dict[str, object]:
    # Only the vocabulary is compared, since versions of `tokenizers` serialize the rest of the file differently.
    vocabulary = (read_settings(folder / "tokenizer.json").get("model") or {}).get("vocab") or ()
    tokens = (
        sorted(vocabulary, key=vocabulary.__getitem__)
        if isinstance(vocabulary, dict)
        else [row[0] for row in vocabulary]
    )
    return {
        "tokenizer": f"{len(tokens):,} tokens, with the hash {_digest(tokens)}",
        "lower case": text.lower_case,
        "length limit": text.max_length,
        "truncation side": "left" if text.truncate_left else "right",
        "default prompt": text.prefix,
        **{f"prompt {name}": prompt for name, prompt in text.prompts.items() if prompt},
        "ranking prompt": text.prompt,
        "score tokens": text.score_tokens and list(text.score_tokens),
        "chat template": text.chat_template and f"the hash {_digest(text.chat_template)}",
    }


def _of_pooling(sentence: SentenceFolder) -> dict[str, object]:
    modes = [mode for step in sentence.steps if step.kind == "Pooling" for mode in pooling_modes(step.config)]
    later = [step.kind for step in sentence.steps if step.kind != "Pooling"]
    return {"pooling": " and ".join(modes), "modules after pooling": later, "truncate_dim": sentence.truncate_dim}


def _of_predictions(processor: Processor) -> Iterator[tuple[str, object]]:
    yield from ((name, value) for name, value in processor.task.decisions(processor).items() if name in _SCORING)
    yield "most weights or scores kept", processor.settings.most_active
    if isinstance(processor, GeneratingProcessor):
        yield from ((f"generation: {name}", value) for name, value in dataclasses.asdict(processor.rules).items())


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]


def _shown(value: object) -> str:
    return "none" if value is None else shortened(json.dumps(value, ensure_ascii=False), _SHOWN)
