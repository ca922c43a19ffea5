"""The parts that an exporter returns for a checkpoint, and the one function that makes a source of them."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxpress.export.checkpoints.loading import Loaded, Network
from onnxpress.export.departures import departures
from onnxpress.export.folder import ProcessorFiles, class_names, with_common_sizes, write_folder
from onnxpress.export.libraries.pipelines import pipeline_library
from onnxpress.export.source import Library, Source
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.processors.processor import Processor


@dataclass(frozen=True)
class Parts:
    loaded: Loaded
    network: Network
    files: ProcessorFiles
    # Makes the reference from the unmerged model and the bundle's processor, or says why there is none.
    library: Callable[[Loaded, Processor], Library | str] = pipeline_library
    labels: Sequence[str] | None = None  # None takes the classes from config.json and --labels
    config: Mapping[str, Any] = field(default_factory=dict)  # what is to be added to config.json


def assemble(parts: Parts, folder: Path) -> Source:
    """Write the model's config and processor files into `folder`, and return the model as a `Source`."""
    loaded, network, checkpoint, task = parts.loaded, parts.network, parts.loaded.checkpoint, parts.loaded.task
    loaded.refuse_switches()
    config = {**with_common_sizes(checkpoint.config, loaded.model.config), **parts.config}
    labels = class_names(checkpoint.options, task, config) if parts.labels is None else parts.labels
    processor = write_folder(folder, checkpoint.options, task, config, labels, parts.files, network.inputs)
    departing = tuple(departures(checkpoint.options, task, checkpoint.folder))
    if checkpoint.tokenizer is not None and (checkpoint.folder / "tokenizer_config.json").is_file():
        departing += ("--tokenizer replaces its tokenizer",)
    return Source(
        checkpoint.name,
        checkpoint.revision,
        processor,
        list(network.inputs),
        task.outputs,
        network.size,
        network.run,
        network.export,
        parts.files.notes,
        streamed=loaded.streamed is not None,
        licence=checkpoint.licence,
        paddings=processor.paddings,
        library=lambda: parts.library(loaded.as_saved(), processor),
        departures=departing,
        is_merged=checkpoint.adapter is not None,
    )


def trial_processor(loaded: Loaded, files: ProcessorFiles, inputs: Sequence[InputSpec]) -> Any:
    """Open a processor from `files` in a temporary folder, for an exporter that must run the model to decide."""
    checkpoint = loaded.checkpoint
    with tempfile.TemporaryDirectory(prefix="onnxpress-") as folder:
        return write_folder(Path(folder), checkpoint.options, loaded.task, checkpoint.config, (), files, inputs)
