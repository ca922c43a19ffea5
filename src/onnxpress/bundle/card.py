"""The bundle's model card. It is made to be published, so it never quotes the user's samples, notes or paths."""

from __future__ import annotations

from pathlib import Path

from onnxpress.bundle.templating import fill
from onnxpress.results import BuildResult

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


def write_card(folder: Path, result: BuildResult, revision: str | None) -> None:
    """`revision` is the source's commit on the Hub, or None if it came from a local file or folder."""
    arguments, field = _USAGE[result.task]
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
    )
    (folder / "README.md").write_bytes(card.encode())
