"""List the build options that make a bundle's answers differ from those of the model's own library."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnxpress.export.sentence_folder import library_mode, pooling_modes, read_sentence_folder
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.processors.processor import Task


def departures(options: SourceOptions, task: Task, folder: Path) -> Iterator[str]:
    """Yield a phrase for each option that changes the model's answers. No phrase quotes a prompt or a path."""
    may_override = task.kind.is_text and (options.pooling or options.prompts or options.prompt_name)
    sentence = read_sentence_folder(folder) if may_override else None
    steps, text = (sentence.steps, sentence.text) if sentence else ((), {})
    modes = [mode for step in steps if step.kind == "Pooling" for mode in pooling_modes(step.config)]
    if options.pooling and modes and modes != [library_mode(options.pooling)]:
        yield f"--pooling {options.pooling} replaces its pooling by {' and '.join(modes)}"
    own, given = text.get("prompts", {}), options.prompts or {}
    if any(own.get(name) and own[name] != prompt for name, prompt in given.items()):
        yield "--prompts replaces one of its prompts"
    if options.prompt_name and {**own, **given}.get(options.prompt_name) != text.get("prefix", ""):
        yield "--prompt-name changes its default prompt"
    if options.max_length:
        yield f"--max-length cuts texts at {options.max_length:,} tokens"
    if options.language:
        yield "--language fixes the spoken language"
