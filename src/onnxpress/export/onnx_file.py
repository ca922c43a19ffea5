"""Open an ONNX file as a source. A config and a tokenizer or preprocessor beside it, or a folder up, give it a task."""

from __future__ import annotations

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.export.clues import Clues
from onnxpress.export.departures import departures
from onnxpress.export.exporters import choose_exporter, exporter_of
from onnxpress.export.folder import ProcessorFiles, class_names, write_folder
from onnxpress.export.hub import Checkpoint
from onnxpress.export.paths import without_paths
from onnxpress.export.sentence_folder import (
    SentenceFolder,
    ranker_activation,
    read_sentence_folder,
    with_sentence_settings,
)
from onnxpress.export.source import Export, Library, Source, SourceOptions
from onnxpress.graph.edit import opset
from onnxpress.graph.normalize import normalize, strip_traces
from onnxpress.graph.opsets import with_opset
from onnxpress.graph.ports import TEXT_INPUTS, input_specs, output_names
from onnxpress.graph.reading import read_model
from onnxpress.json_files import read_settings
from onnxpress.runtime.manifest import MANIFEST
from onnxpress.runtime.padding import PADDINGS_KEY
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.tokenization import NO_LIMIT, USUAL_MAX_LENGTH, TextSettings
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks import find_task

_COMPANIONS = {
    Kind.TEXT: ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    Kind.PAIR: ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    Kind.IMAGE: ("preprocessor_config.json",),
    Kind.FEED: (),
}
# An embedder from another exporter may have any of these outputs.
_EMBEDDINGS = {"last_hidden_state", "sentence_embedding", "image_embeds", "pooler_output"}


def open_onnx(options: SourceOptions, bundle: Path) -> Source:
    path = Path(options.model).expanduser()
    for flag, given in (
        ("--revision", options.revision),
        ("--pooling", options.pooling),
        ("--prompt", options.prompt),
        ("--score-tokens", options.score_tokens),
        ("--score-temperature", options.score_temperature),
        ("--language", options.language),
    ):
        if given:
            raise OnnxpressError(f"{flag} does not apply to an ONNX file. Leave it out.")
    file = read_model(path)
    normalize(file.model)
    if options.opset is not None and options.opset < opset(file.model):
        raise OnnxpressError(f"{path} is in opset {opset(file.model)}, which cannot be lowered. Leave out --opset.")
    folder = path.absolute().parent
    folder = folder.parent if folder.name == "onnx" and not (folder / "config.json").is_file() else folder
    config = read_settings(folder / "config.json")
    inputs, outputs = input_specs(file.model), output_names(file.model)
    task = _task(options, folder, config, file.model)
    labels = class_names(options, task, config)
    is_exact = task.kind is Kind.FEED and not options.drop_padding and PADDINGS_KEY not in file.model.metadata_props
    config = {**config, PADDINGS_KEY: {}} if is_exact else {k: v for k, v in config.items() if k != PADDINGS_KEY}

    takes_prompts = task.takes_any_graph and exporter_of(task).takes_prompts
    if (options.prompts or options.prompt_name) and not takes_prompts:
        raise OnnxpressError("--prompts and --prompt-name are for embedders and cross-encoders. Leave them out.")
    beside = Checkpoint(dataclasses.replace(options, model=str(folder)), folder, on_hub=False)
    sentence = read_sentence_folder(folder) if takes_prompts else None
    files, head = _processor_files(beside, task, sentence), None
    if sentence is not None and not sentence.is_cross_encoder and task.outputs[-1] not in outputs and task.pools:
        from onnxpress.export.file_pooling import FilePooling  # torch takes seconds to import

        assert files.text is not None
        head = FilePooling(file.model, sentence, options, files.text)
        inputs, outputs, files = [*inputs, *head.new_inputs], (*outputs, task.outputs[-1]), files.and_then(head.save)
    elif sentence is not None and files.text and (sentence.truncate_dim or not files.text.pools_prompt):
        raise OnnxpressError(
            f"{path.name} pools by itself, so it cannot follow truncate_dim or include_prompt in the files beside it. "
            "Build from the checkpoint."
        )

    def export() -> Export:
        strip_traces(file.model)
        # Other programs read the metadata, for class names or a sampling rate, so only the paths in it are removed.
        metadata = file.model.metadata_props
        metadata.update({key: without_paths(value) for key, value in metadata.items()})
        file.model.graph.name = without_paths(file.model.graph.name or "main")
        graph = with_opset(file.model, options.opset or 1, "--opset")
        return Export(head.added_to(graph) if head else graph)

    def library() -> Library | str:
        from onnxpress.export.libraries.onnx_files import file_library  # Transformers takes seconds to import

        return file_library(beside, processor, sentence, head is not None)

    processor = write_folder(bundle, options, task, config, labels, files, inputs)
    note = "No config.json with a tokenizer or preprocessor that fits lies beside the file, so it is taken as arrays."
    notes: tuple[str, ...] = (note,) if task.kind is Kind.FEED and options.task is None else files.notes
    if task.name == "feature-extraction" and "sentence_embedding" not in outputs:
        notes = ("The file does no pooling, so `run` and the checks take the mean of its tokens, not normalised.",)
    source = Source(path.name, None, processor, inputs, outputs, file.size, path, export, notes, library=library)
    source = dataclasses.replace(
        source, paddings=processor.paddings, departures=tuple(departures(options, task, folder))
    )
    return dataclasses.replace(source, completed=head.after) if head else source


def _processor_files(beside: Checkpoint, task: Task, sentence: SentenceFolder | None) -> ProcessorFiles:
    folder, options = beside.folder, beside.options
    if task.kind is Kind.IMAGE:
        from onnxpress.export.preprocessors import image_preprocessor  # Transformers takes seconds to import

        return image_preprocessor(beside)

    def save(bundle: Path) -> None:
        for name in _COMPANIONS[task.kind]:
            if (folder / name).is_file():
                shutil.copyfile(folder / name, bundle / name)

    if task.kind is Kind.FEED:
        return ProcessorFiles(save)
    config = read_settings(folder / "config.json")
    text = with_sentence_settings(_text_settings(folder, config, task, sentence), sentence, options)
    if text.message_format:
        from onnxpress.export.preprocessors import load_tokenizer, with_chat_template

        text = with_chat_template(text, load_tokenizer(beside))
    if task.name != "text-ranking":
        return ProcessorFiles(save, text)
    has_one_score = len(config.get("id2label") or ()) <= 1
    activation = ranker_activation(folder, config, 1) if has_one_score else None
    return ProcessorFiles(save, text, answers=AnswerSettings(activation))


def _task(options: SourceOptions, folder: Path, config: dict[str, Any], model: ir.Model) -> Task:
    specs, outputs = input_specs(model), set(output_names(model))

    def fits(task: Task) -> bool:
        if not task.takes_any_graph:
            return False
        known = ("pixel_values",) if task.kind is Kind.IMAGE else TEXT_INPUTS
        readable = set(task.outputs) <= outputs or (task.pools and bool(_EMBEDDINGS & outputs))
        takes_any_batch = all(
            spec.name in known and any(isinstance(dim, str) for dim in spec.shape[:1]) for spec in specs
        )
        takes_any_length = task.kind is Kind.IMAGE or all(isinstance(dim, str) for spec in specs for dim in spec.shape)
        has_files = (folder / _COMPANIONS[task.kind][0]).is_file()
        return has_files and readable and takes_any_batch and takes_any_length

    if options.task is not None:
        task = find_task(options.task)
        if task.kind is not Kind.FEED and not task.takes_any_graph:
            raise OnnxpressError(f"{task.name} is built from a checkpoint. Give its folder, or use --task tensors.")
        if task.kind is not Kind.FEED and not fits(task):
            raise OnnxpressError(
                f"For {task.name}, {options.model} needs {_COMPANIONS[task.kind][0]} beside it, inputs with "
                f"Transformers' names and free lengths, and the output {task.outputs[0]}. Or use --task tensors."
            )
        return task
    try:
        guesses = [choose_exporter(Clues(options, folder, config)).task] if config else []
    except OnnxpressError:
        guesses = []  # the caller is told that the model is taken as arrays
    guesses += [find_task("feature-extraction")]
    return next(filter(fits, guesses), find_task("tensors"))


def _text_settings(folder: Path, config: dict[str, Any], task: Task, sentence: SentenceFolder | None) -> TextSettings:
    stated = read_settings(folder / "tokenizer_config.json") | dict(sentence.tokenizer if sentence else {})
    mask, positions = stated.get("mask_token"), config.get("max_position_embeddings")
    limits = [limit for limit in (stated.get("model_max_length"), positions) if limit and 0 < limit < NO_LIMIT]
    return TextSettings(
        int(min(limits, default=USUAL_MAX_LENGTH)),
        config.get("pad_token_id") or 0,
        stated.get("padding_side") == "left",
        mask["content"] if isinstance(mask, dict) else mask,
        truncate_left=stated.get("truncation_side") == "left" and not task.reads_offsets,
        spaces_start_words=not (read_settings(folder / "tokenizer.json").get("model") or {}).get(
            "continuing_subword_prefix"
        ),
        alphabet=(read_settings(folder / MANIFEST).get("text") or {}).get("alphabet"),  # if it is a trimmed bundle's
    )
