"""Everything in a bundle besides its ONNX files."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from onnxpress.bundle.card import write_card
from onnxpress.bundle.manifest import Manifest, Model, hash_files, write_manifest
from onnxpress.bundle.references import write_references
from onnxpress.bundle.report import write_report
from onnxpress.measure.checks import none_failed
from onnxpress.pipeline.build_request import BuildRequest
from onnxpress.pipeline.making import Made
from onnxpress.results import BuildResult
from onnxpress.sources.source import Source
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.task import Answer

_LIBRARIES = (
    "onnxpress",
    "onnx",
    "onnx-ir",
    "onnxruntime",
    "onnxscript",
    "torch",
    "transformers",
    "tokenizers",
    "numpy",
)


def complete_bundle(
    folder: Path,
    source: Source,
    request: BuildRequest,
    made: Sequence[Made],
    references: Sequence[Answer],
    result: BuildResult,
    command: str,
) -> None:
    source.save_files(folder)
    write_references(folder, references)
    write_card(folder, result, source.revision)
    write_report(folder, result, command, {item.report.precision: item.verdict.moved for item in made})
    encoder = source.frontend.encoder
    # A bundle gets published, so it keeps neither the user's paths nor the notes, which may quote their data.
    public_result = {
        name: value for name, value in dataclasses.asdict(result).items() if name not in ("bundle", "notes")
    }
    models = {
        item.report.precision: Model(
            item.report.path,
            item.plan.budget,
            item.verdict.reference_db,
            item.report.passed and none_failed(result.checks),
        )
        for item in made
    }
    manifest = Manifest(
        source.name,
        source.revision,
        result.task,
        result.target,
        encoder.settings if isinstance(encoder, TextEncoder) else None,
        models,
        request.given(),
        {item.report.precision: dataclasses.asdict(item.plan) for item in made},
        public_result,
        _versions(),
        hash_files(folder),
    )
    write_manifest(folder, manifest)


def _versions() -> dict[str, str]:
    installed = ((name, found) for name in _LIBRARIES for found in importlib.metadata.distributions(name=name))
    return {name: found.version for name, found in installed}
