"""Open whichever kind of model the user named."""

from __future__ import annotations

import dataclasses
import importlib
import tempfile
from pathlib import Path

from onnxpress.call import Feature
from onnxpress.errors import OnnxpressError, needing_the_full_install, unknown_choice
from onnxpress.export.checkpoints.prompts import ranks_by_prompt
from onnxpress.export.clues import Clues
from onnxpress.export.exporters import Exporter, choose_exporter
from onnxpress.export.folder import class_names
from onnxpress.export.hub import ADAPTER_CONFIG, Checkpoint, files_of, find_files
from onnxpress.export.modules.request import ModuleOptions, names_module
from onnxpress.export.onnx_file import open_onnx
from onnxpress.export.refusals import refuse_unsupported
from onnxpress.export.sentence_folder import MODULES
from onnxpress.export.source import POOLINGS, Source, SourceOptions
from onnxpress.runtime.tasks import find_task


def open_source(options: SourceOptions, folder: Path | None = None) -> Source:
    """Open a model, and write its config and processor files into `folder`, or else into a temporary one."""
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="onnxpress-") as temporary:
            return open_source(options, Path(temporary))
    if options.task is not None:
        find_task(options.task)
    if options.pooling not in (None, *POOLINGS):
        raise unknown_choice("pooling", options.pooling, POOLINGS)
    if names_module(options.model) or (options.module is not None and options.module.instance is not None):
        return _open_module(options, folder)
    is_file = Path(options.model).suffix.lower() == ".onnx" and not Path(options.model).is_dir()
    if options.module is not None and (is_file or set(options.module.given()) != {"tokenizer"}):
        raise options.module.misplaced()
    if is_file:
        return open_onnx(options, folder)
    tokenizer = files_of(options.module.tokenizer, options.trust_remote_code) if options.module else None
    return _open_checkpoint(options, tokenizer, folder)


def _open_checkpoint(options: SourceOptions, tokenizer: Checkpoint | None, folder: Path) -> Source:
    checkpoint = find_files(options)
    refuse_unsupported(checkpoint)
    if checkpoint.has_file(ADAPTER_CONFIG):
        with needing_the_full_install("An adapter"):
            from onnxpress.export.checkpoints.adapters import merged_checkpoint  # torch takes seconds to import
        checkpoint = merged_checkpoint(checkpoint)
    checkpoint = dataclasses.replace(checkpoint, tokenizer=tokenizer)
    prompted = ranks_by_prompt(options, checkpoint.config, (checkpoint.folder / MODULES).is_file())
    exporter = choose_exporter(clues := Clues(options, checkpoint.folder, checkpoint.config, prompted))
    _refuse_idle_options(options, exporter, prompted)
    if tokenizer is not None and not exporter.task.processor.generates and not exporter.task.kind.is_text:
        raise OnnxpressError(f"{exporter.task.name} takes no tokenizer from elsewhere. Leave out --tokenizer.")
    if not (clues.is_timm or Feature.CANDIDATES in exporter.task.processor.features):
        class_names(options, exporter.task, checkpoint.config)  # a wrong --labels is refused before the download
    with needing_the_full_install("A checkpoint"):
        from onnxpress.export.checkpoints.assembly import assemble  # torch takes seconds to import

        module = importlib.import_module(f"onnxpress.export.checkpoints.{exporter.module}")
    return assemble(module.parts(checkpoint, exporter.task), folder)


def _open_module(options: SourceOptions, folder: Path) -> Source:
    # A source that was read from a manifest comes with its revision, so this also keeps a manifest from running code.
    if options.revision is not None:
        raise OnnxpressError(f"{options.model} is not on the Hub, so it has no revision. Name it without one.")
    if options.pooling is not None:
        raise OnnxpressError("A module's forward does its own pooling. Leave out --pooling.")
    if options.prompt or options.score_tokens or options.score_temperature is not None:
        raise OnnxpressError("A module's forward makes its own score. Leave out --prompt and the --score options.")
    if options.prompts or options.prompt_name or options.language:
        raise OnnxpressError("A module takes no --prompts, --prompt-name or --language. Leave them out.")

    with needing_the_full_install("A PyTorch module"):
        from onnxpress.export.modules.opening import open_module  # torch takes seconds to import

    return open_module(options, options.module or ModuleOptions(), folder)


def _refuse_idle_options(options: SourceOptions, exporter: Exporter, prompted: bool) -> None:
    task = exporter.task
    if options.pooling and not task.pools:
        raise OnnxpressError(f"{task.name} makes no embedding to pool. Leave out --pooling.")
    if (options.prompts or options.prompt_name) and not exporter.takes_prompts:
        raise OnnxpressError("--prompts and --prompt-name are for embedders and cross-encoders. Leave them out.")
    if options.language is not None and Feature.LANGUAGES not in task.processor.features:
        raise OnnxpressError(f"{task.name} has no language to choose in this model. Leave out --language.")
    if (prompted and task.name != "text-ranking") or (not prompted and options.score_temperature is not None):
        raise OnnxpressError(
            "--prompt, --score-tokens and --score-temperature make a language model rank documents. "
            "Use them with --task text-ranking, or leave them out."
        )
