"""Turn a source into one with a trimmed vocabulary: its files, its graph, and the ids fed to the original."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.export.source import Export, Library, Source
from onnxpress.export.vocabulary.alphabets import Alphabets, find_alphabets
from onnxpress.export.vocabulary.table import trim_table
from onnxpress.export.vocabulary.tokenizer_json import NewIds, kept_ids, renumbered
from onnxpress.graph.ports import InputSpec
from onnxpress.json_files import read_json, read_settings, write_json
from onnxpress.results import Prediction
from onnxpress.runtime.bundle import open_processor
from onnxpress.runtime.manifest import hash_files, read_manifest, write_manifest
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import fill_mask, sparse_embedding
from onnxpress.runtime.tasks.multi_vector_embedding import ROLES
from onnxpress.runtime.tensors import Array, Runner

_COMPARED_TEXTS, _NAMES_SHOWN = 2000, 24
_OTHER_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model")  # with the old ids


def can_trim(task: Task) -> bool:
    """Whether the task allows trimming. One that outputs token ids, or a score for each, needs every token."""
    return task.kind.is_text and not task.processor.generates and task not in (fill_mask.TASK, sparse_embedding.TASK)


def with_trimmed_vocabulary(source: Source, folder: Path, texts: Iterator[str]) -> Source:
    """Rewrite the tokenizer's files in `folder` for the alphabets of `texts`, and return the source that fits them."""
    whole = source.processor
    if not can_trim(whole.task) or not isinstance(whole, TextProcessor):
        raise OnnxpressError(f"{whole.task.name} takes no text, or answers with tokens. Leave out --trim-vocabulary.")
    if whole.tokenizer.settings.alphabet is not None:
        raise OnnxpressError("This model's vocabulary is already trimmed. Build from the checkpoint that it came from.")
    settings, first = whole.tokenizer.settings, list(itertools.islice(texts, _COMPARED_TEXTS))
    own = [
        settings.prefix,
        settings.prompt,
        settings.chat_template,
        *settings.prompts.values(),
        *whole.settings.candidates,
    ]
    always = whole.tokenizer.normalized(" ".join(filter(None, own)))
    alphabets = find_alphabets(map(whole.tokenizer.normalized, itertools.chain(first, texts)), always)
    content, config = read_json(folder / "tokenizer.json"), read_settings(folder / "config.json")
    named = {value for key, value in config.items() if _is_token_id(key, value) and value < whole.tokenizer.size}
    old_ids = np.array(sorted(kept_ids(content, alphabets) | named | {settings.pad_id}))
    new_ids = {int(old): new for new, old in enumerate(old_ids)}
    _rewrite_files(folder, renumbered(content, new_ids), new_ids, alphabets)

    trimmed = open_processor(folder)
    assert isinstance(trimmed, TextProcessor)
    for text in itertools.filterfalse(trimmed.tokenizer.has_other_alphabet, first):
        if old_ids[trimmed.tokenizer.tokenize(text, None).ids].tolist() != whole.tokenizer.tokenize(text, None).ids:
            raise OnnxpressError(
                "Trimming changes this tokenizer's tokens for your texts. Leave out --trim-vocabulary."
            )

    def export() -> Export:
        trim_table((exported := source.export()).graph, old_ids)
        return exported

    def library() -> Library | str:
        if isinstance(found := source.library(), str):
            return found
        to_new = np.searchsorted(old_ids, np.arange(old_ids[-1] + 1))  # a library's own tokenizer gives the old ids

        def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
            return found.answer(samples, call, _translated(original, to_new))

        return dataclasses.replace(found, answer=answer)

    inputs = [_with_new_ids(spec, new_ids) if spec.name == "input_ids" else spec for spec in source.inputs]
    return dataclasses.replace(
        source,
        processor=trimmed,
        inputs=inputs,
        export=export,
        library=library,
        completed=lambda run: _translated(source.completed(run), old_ids),
        untrimmed=source,
        example=None,  # it holds the old ids
        notes=(*source.notes, _note(alphabets, len(old_ids), whole.tokenizer.size)),
    )


def _translated(run: Runner, ids: Array) -> Runner:
    return lambda feed: run({**feed, "input_ids": ids[feed["input_ids"]].astype(feed["input_ids"].dtype)})


def _with_new_ids(spec: InputSpec, new_ids: NewIds) -> InputSpec:
    last = None if spec.last is None else new_ids.get(spec.last)
    return dataclasses.replace(spec, limit=_count_below(new_ids, spec.limit), last=last)


def _count_below(new_ids: NewIds, rows: int | None) -> int:
    """Count the kept tokens that had a row in the table. A tokenizer can have added tokens beyond its model's table."""
    return sum(rows is None or old < rows for old in new_ids)


def _is_token_id(key: str, value: object) -> bool:
    return key.endswith("_token_id") and isinstance(value, int) and value >= 0


def _rewrite_files(folder: Path, tokenizer: dict[str, Any], new_ids: NewIds, alphabets: Alphabets) -> None:
    (folder / "tokenizer.json").write_bytes(json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")).encode())
    for file in (file for pattern in _OTHER_VOCABULARIES for file in folder.glob(pattern)):
        file.unlink()
    config = read_settings(folder / "config.json")
    config |= {key: new_ids.get(value, value) for key, value in config.items() if _is_token_id(key, value)}
    write_json(folder / "config.json", config | {"vocab_size": _count_below(new_ids, config.get("vocab_size"))})
    config = read_settings(folder / "tokenizer_config.json")
    if added := config.get("added_tokens_decoder"):
        config["added_tokens_decoder"] = {new_ids[int(id)]: token for id, token in added.items() if int(id) in new_ids}
    write_json(folder / "tokenizer_config.json", config)
    if roles := read_settings(folder / ROLES):
        for role in roles.values():
            role |= {key: [new_ids[id] for id in role[key] if id in new_ids] for key in ("skipped_ids", "kept_ids")}
            role["expansion_id"] = new_ids.get(role["expansion_id"], 0)
        write_json(folder / ROLES, roles)
    manifest = read_manifest(folder)
    assert manifest.text is not None
    text = dataclasses.replace(manifest.text, pad_id=new_ids[manifest.text.pad_id], alphabet=alphabets.ranges())
    write_manifest(folder, dataclasses.replace(manifest, text=text, hashes=hash_files(folder)))


def _note(alphabets: Alphabets, kept: int, whole: int) -> str:
    def listed(names: tuple[str, ...]) -> str:
        return ", ".join(names[:_NAMES_SHOWN]) + (" and more" if len(names) > _NAMES_SHOWN else "")

    rare = f" Too rare in your data to keep: {listed(alphabets.too_rare)}." if alphabets.too_rare else ""
    return (
        f"The vocabulary was trimmed to {kept:,} of {whole:,} tokens, for these alphabets: {listed(alphabets.names)}."
        f"{rare} A text with other letters is marked in its prediction."
    )
