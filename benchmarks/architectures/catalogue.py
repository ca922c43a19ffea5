"""Which architectures are swept, and for which task. docs/models.md states the same rule in words."""

from __future__ import annotations

from dataclasses import dataclass

import transformers
from transformers.models.auto import modeling_auto

# The auto mappings that name an architecture. It is built for the first task here that it has a class for.
_TEXT = {
    "SEQUENCE_CLASSIFICATION": "text-classification",
    "TOKEN_CLASSIFICATION": "token-classification",
    "QUESTION_ANSWERING": "question-answering",
    "MASKED_LM": "fill-mask",
}
_VISION = {"IMAGE_CLASSIFICATION": "image-classification", "IMAGE": "image-feature-extraction"}
_GENERATING = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
# No mapping or signature says so; their `forward` raises without these.
_NEEDS_MORE = {
    "bros": "needs a box for each word",
    "imagegpt": "takes colour clusters as tokens, and is a decoder",
    "layoutlmv2": "needs a picture of the page",
    "lxmert": "needs features from an object detector",
}


@dataclass(frozen=True)
class Architecture:
    name: str  # its `model_type`
    task: str
    class_name: str
    left_out: str = ""  # why it fits none of the tasks

    @property
    def sees(self) -> bool:
        return self.task in _VISION.values()


def names() -> list[str]:
    generating = {name for kind in _GENERATING for name in _mapping(kind)} - set(_mapping("MASKED_LM"))
    text = {name for kind in _TEXT for name in _mapping(kind)} - generating
    return sorted(text) + sorted({name for kind in _VISION for name in _mapping(kind)} - text)


def find(name: str) -> Architecture:
    kind, task = next(item for item in (_TEXT | _VISION).items() if name in _mapping(item[0]))
    classes = _mapping(kind)[name]
    class_name = classes if isinstance(classes, str) else classes[0]
    return Architecture(name, task, class_name, _why_left_out(name, class_name))


def _mapping(kind: str) -> dict[str, str | tuple[str, ...]]:
    return getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")


def _why_left_out(name: str, class_name: str) -> str:
    config = transformers.CONFIG_MAPPING[name]
    if getattr(config, "is_encoder_decoder", False):
        return "an encoder-decoder"
    has_twin = class_name.replace("ForSequenceClassification", "ForCausalLM") != class_name and hasattr(
        transformers, class_name.replace("ForSequenceClassification", "ForCausalLM")
    )
    if name not in _mapping("MASKED_LM") and (has_twin or any(name in _mapping(kind) for kind in _GENERATING)):
        return "a decoder, or a part of a model that generates"
    if hasattr(config, "num_frames") and name not in _mapping("MASKED_LM"):
        return "takes video"
    return _NEEDS_MORE.get(name, "")
