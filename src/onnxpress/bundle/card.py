"""The bundle's model card. It is made to be published, so it never quotes the user's samples, notes or paths."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxpress.bundle.templating import fill
from onnxpress.graph.ports import InputSpec
from onnxpress.precisions import default_file, verdicts_of
from onnxpress.results import BuildResult
from onnxpress.rewrites import padding
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.tasks import find_task

REPO_PLACEHOLDER = "OWNER/REPOSITORY"  # `push` puts the real name in its place

_OUR_SAMPLES = {"built-in": "of onnxpress's built-in samples", "made-up": "random inputs"}

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def write_card(
    folder: Path,
    result: BuildResult,
    revision: str | None,
    licence: Mapping[str, str] | None = None,
    text: TextSettings | None = None,
    inputs: Sequence[InputSpec] = (),
) -> None:
    """Write the model card as README.md. `revision` is the source's commit on the Hub, or None if it is local."""
    task = find_task(result.task)
    usage = task.usage
    files = {file.precision: file for file in result.files}
    verdicts = verdicts_of(result)
    default = default_file(verdicts)
    is_plain = text is None or _needs_only_its_tokenizer(text)
    can_be_fed = text is not None and is_plain and all(spec.name in _ENCODING_FIELDS for spec in inputs)
    card = fill(
        "card.md",
        # Fields are passed one by one, so that the template cannot reach the notes, the paths or the data's name.
        source=result.source,
        revision=revision,
        task=result.task,
        pipeline_tag=task.hub_name or task.name,
        target=result.target,
        passed=result.passed,
        departures=result.departures,
        input_limits=result.input_limits,
        original_size=result.original_size,
        files=result.files,
        judged_on=result.samples.judged_on,
        samples=_OUR_SAMPLES.get(result.samples.origin, "of the builder's own samples"),
        unpadded=any(rewrite.id == padding.REWRITE.id and rewrite.count > 0 for rewrite in result.rewrites),
        arguments=usage.arguments,
        field=task.answer.example,
        licence=licence or {},
        repo=REPO_PLACEHOLDER,
        default_file=files.get(default),
        named_precision=default if verdicts.get(default) is False else None,  # `load` needs a failed file named
        is_plain=is_plain,
        is_trimmed=text is not None and text.alphabet is not None,
        reads_text=task.kind.is_text,
        browser_arguments=usage.browser_arguments if is_plain else None,
        texts=usage.tokenizer_arguments if can_be_fed else None,
        feed=[(spec.name, _ENCODING_FIELDS.get(spec.name), spec.dtype.name) for spec in inputs],
    )
    if text is not None and text.mask_token and re.fullmatch(r"[<\[]\w+[>\]]", text.mask_token):
        card = card.replace("the [MASK] of", f"the {text.mask_token} of")
    (folder / "README.md").write_bytes(card.encode())


def _needs_only_its_tokenizer(text: TextSettings) -> bool:
    """Return whether every setting that tokenizer.json cannot hold, such as a prefix, has its default."""
    return not (text.lower_case or text.prefix or text.prompt or text.message_format) and text.pools_prompt
