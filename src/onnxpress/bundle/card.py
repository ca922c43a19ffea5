"""The bundle's model card. It is made to be published, so it never quotes the user's samples, notes or paths."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxpress.bundle.templating import fill
from onnxpress.graph.ports import InputSpec
from onnxpress.results import BuildResult
from onnxpress.tasks.encoding.text import TextSettings

REPO_PLACEHOLDER = "OWNER/REPOSITORY"  # `push` puts the real name in its place

_OUR_SAMPLES = {"built-in": "of onnxpress's built-in samples", "made-up": "random inputs"}
_UNPADDED = "products run without padding"

# For each task: what to call the model with, and what to read from a prediction.
_USAGE = {
    "text-classification": ('["The parcel came a day early."]', "labels[0]"),
    "token-classification": ('["Ada Lovelace was born in London."]', "spans"),
    "question-answering": ('["Ada Lovelace was born in London."], query="Where was she born?"', "spans"),
    "fill-mask": ('["Paris is the [MASK] of France."]', "labels[0]"),
    "text-ranking": ('["Paris is in France.", "Bees make honey."], query="Where is Paris?"', "score"),
    "feature-extraction": ('["A first sentence.", "And a second."]', "vector"),
    "image-classification": ('["photo.jpg"]', "labels[0]"),
    "image-feature-extraction": ('["photo.jpg"]', "vector"),
    "zero-shot-image-classification": ('["photo.jpg"], labels=["a cat", "a dog"]', "labels[0]"),
    "automatic-speech-recognition": ('["speech.wav"]', "text"),
    "text-generation": ('["Once upon a time"], max_new_tokens=40', "text"),
    "text2text-generation": ('["translate English to German: Good morning."]', "text"),
    "tensors": ('["inputs.npz"]', "outputs"),
}
# What to give a plain tokenizer, and what to give Transformers.js. A task that is not listed has no such snippet.
_TEXTS = {
    **{
        task: _USAGE[task][0]
        for task in ("text-classification", "token-classification", "fill-mask", "feature-extraction")
    },
    "question-answering": '[("Where was she born?", "Ada Lovelace was born in London.")]',
    "text-ranking": '[("Where is Paris?", "Paris is in France.")]',
}
_BROWSER_TASKS = {
    **{
        task: _USAGE[task][0]
        for task in (
            "text-classification",
            "token-classification",
            "fill-mask",
            "image-classification",
            "image-feature-extraction",
        )
    },
    "text-generation": '"Once upon a time", { max_new_tokens: 40 }',
    "text2text-generation": '"translate English to German: Good morning."',
    "question-answering": '"Where was she born?", "Ada Lovelace was born in London."',
    "feature-extraction": '["A first sentence.", "And a second."], { padding: true, truncation: true }',
    "text-ranking": '["Where is Paris?"], { text_pair: ["Paris is in France."], padding: true, truncation: true, '
    "return_token_type_ids: true }",
}
_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def write_card(
    folder: Path,
    result: BuildResult,
    revision: str | None,
    licence: Mapping[str, str] | None = None,
    text: TextSettings | None = None,
    inputs: Sequence[InputSpec] = (),
) -> None:
    """`revision` is the source's commit on the Hub, or None if it came from a local file or folder."""
    arguments, field = _USAGE[result.task]
    is_plain = text is None or _needs_only_its_tokenizer(text)
    can_be_fed = text is not None and is_plain and all(spec.name in _ENCODING_FIELDS for spec in inputs)
    card = fill(
        "card.md",
        # Field by field, so that the template cannot reach the notes, the bundle's path or the data's name.
        source=result.source,
        revision=revision,
        task=result.task,
        target=result.target,
        passed=result.passed,
        original_size=result.original_size,
        files=result.files,
        judged_on=result.samples.judged_on,
        samples=_OUR_SAMPLES.get(result.samples.origin, "of the builder's own samples"),
        unpadded=any(rewrite.name == _UNPADDED and rewrite.count > 0 for rewrite in result.rewrites),
        arguments=arguments,
        field=field,
        licence=licence or {},
        repo=REPO_PLACEHOLDER,
        default_file=next((file for file in result.files if file.precision != "fp32"), next(iter(result.files), None)),
        is_plain=is_plain,
        browser_tasks=_BROWSER_TASKS if is_plain else {},
        texts=_TEXTS.get(result.task) if can_be_fed else None,
        feed=[(spec.name, _ENCODING_FIELDS.get(spec.name), spec.dtype.name) for spec in inputs],
    )
    if text is not None and text.mask_token and re.fullmatch(r"[<\[]\w+[>\]]", text.mask_token):
        card = card.replace("the [MASK] of", f"the {text.mask_token} of")
    (folder / "README.md").write_bytes(card.encode())


def _needs_only_its_tokenizer(text: TextSettings) -> bool:
    """Every setting that tokenizer.json cannot hold, such as a prefix, has its default."""
    return dataclasses.replace(text, chat_prompt=None) == TextSettings(
        text.max_length, text.pad_id, text.pad_left, text.mask_token, model_max_length=text.model_max_length
    )
