"""Write the first files of a bundle: config.json with the user's labels, and the processor's files."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.answer_kinds import VECTORS
from onnxpress.errors import OnnxpressError
from onnxpress.export.paths import remove_paths
from onnxpress.export.sentence_folder import MODEL_SETTINGS
from onnxpress.export.source import SourceOptions
from onnxpress.export.tokenizer_files import settle_tokenizer
from onnxpress.graph.ports import InputSpec
from onnxpress.json_files import read_settings, write_json
from onnxpress.runtime.bundle import open_processor
from onnxpress.runtime.manifest import Manifest, hash_files, write_manifest
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.sample import Kind

# text-embeddings-inference needs each size under one of its two names, and refuses both at once.
_SIZE_NAMES = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer"}


@dataclass(frozen=True)
class ProcessorFiles:
    """A tokenizer, an image processor or a feature extractor, ready to be saved."""

    save: Callable[[Path], object]
    text: TextSettings | None = None
    inputs: tuple[InputSpec, ...] = ()  # the graph inputs that it makes; empty if they are found some other way
    notes: tuple[str, ...] = ()
    answers: AnswerSettings | None = None  # if they do not follow from config.json

    def with_text(self, text: TextSettings) -> ProcessorFiles:
        return dataclasses.replace(self, text=text)

    def noting(self, *notes: str) -> ProcessorFiles:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def and_then(self, save: Callable[[Path], object]) -> ProcessorFiles:
        return dataclasses.replace(self, save=lambda folder: (self.save(folder), save(folder)))


def with_common_sizes(stored: Mapping[str, Any], loaded: Any) -> dict[str, Any]:
    """Return config.json plus the standard names of sizes that it has under an alias, as `dim` for `hidden_size`."""
    aliased = [name for name, other in _SIZE_NAMES.items() if name in loaded.attribute_map and other not in stored]
    return {**stored, **{name: getattr(loaded, name) for name in aliased if hasattr(loaded, name)}}


def class_names(options: SourceOptions, task: Task, config: Mapping[str, Any]) -> tuple[str, ...]:
    """The user's names for the classes if there are any, else the model's."""
    if not task.has_labels:
        if options.labels is not None:
            raise OnnxpressError(f"{task.name} has no classes to name. Leave out --labels.")
        return ()
    named = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    own = tuple(named.get(index, f"LABEL_{index}") for index in range(len(named) or config.get("num_labels", 2)))
    if options.labels is None:
        return own
    if len(options.labels) != len(own):
        shown = ", ".join(own[:12]) + (", ..." if len(own) > 12 else "")
        raise OnnxpressError(
            f"--labels gives {len(options.labels)} names, but the model has {len(own)} classes ({shown}). "
            "Give one name for each, in that order."
        )
    if "" in options.labels or len(set(options.labels)) < len(own):
        raise OnnxpressError("--labels has a name that is empty or given twice. Give each class a name of its own.")
    return options.labels


def write_folder(
    folder: Path,
    options: SourceOptions,
    task: Task,
    config: Mapping[str, Any],
    labels: Sequence[str],
    files: ProcessorFiles,
    inputs: Sequence[InputSpec],
) -> Processor:
    """Write the processor's files and open them as `load` will, so that what is checked is what ships."""
    named = {"id2label": dict(enumerate(labels)), "label2id": {name: index for index, name in enumerate(labels)}}
    write_json(folder / "config.json", {**config, **(named if labels else {})})
    files.save(folder)
    remove_paths(folder)
    if (text := _with_max_length(files.text, options, task)) is not None:
        is_fixed = any(spec.name == "input_ids" and spec.shape[1:] == (text.max_length,) for spec in inputs)
        settle_tokenizer(folder, text, [spec.name for spec in inputs], is_fixed)
    is_regression = task.regression is not None and config.get("problem_type") == "regression"
    answers = files.answers or AnswerSettings("identity" if is_regression else None)
    answers = dataclasses.replace(answers, similarity=read_settings(folder / MODEL_SETTINGS).get("similarity_fn_name"))
    write_manifest(folder, Manifest("", None, task.name, text, hash_files(folder), answers=answers))
    processor = open_processor(folder)
    if options.max_length is not None and isinstance(processor, TextProcessor):
        _refuse_a_limit_without_room(processor)
    return processor


def _refuse_a_limit_without_room(processor: TextProcessor) -> None:
    tokenizer, is_pair = processor.tokenizer, processor.task.kind is Kind.PAIR
    least = max(tokenizer.least_limit(is_pair, prompt) for prompt in (None, *tokenizer.settings.prompts.values()))
    if least > tokenizer.settings.max_length:
        raise OnnxpressError("--max-length leaves no room for a text beside the special tokens and prompts. Raise it.")


def _with_max_length(text: TextSettings | None, options: SourceOptions, task: Task) -> TextSettings | None:
    if options.max_length is None:
        return text
    if text is None or not task.kind.is_text or task.processor.generates or task.answer is VECTORS:
        raise OnnxpressError(f"{task.name} has no one limit on a text's length to set. Leave out --max-length.")
    if options.max_length > (most := text.model_max_length or text.max_length):
        raise OnnxpressError(f"--max-length is {options.max_length:,}, but this model takes at most {most:,} tokens.")
    return dataclasses.replace(text, max_length=options.max_length)
