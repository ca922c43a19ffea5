"""Write a web bundle's extra files: settings for Transformers.js, a demo page and, if asked for, the runtime."""

from __future__ import annotations

import dataclasses
import functools
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxpress.graph.locations import data_files
from onnxpress.json_files import read_settings, write_json
from onnxpress.precisions import find_precision
from onnxpress.results import BuildResult, FileReport
from onnxpress.runtime.manifest import PAGE, SCRIPTS
from onnxpress.runtime.processors.processor import Processor
from onnxpress.web.engines import DTYPES, WASM, WEBGPU, default_precision, is_for_webgpu, pipeline_name
from onnxpress.web.memory import wasm_objection
from onnxpress.web.runtime import ADDRESSES, DEMO_NEEDS, FILES, PAGES, local_runtime


def complete_web_folder(
    folder: Path, result: BuildResult, processor: Processor, runtime: Mapping[str, Path] | None
) -> None:
    """Add the web files to `folder`. The page loads a copy of `runtime` if that is given, and else uses the CDN."""
    _declare_files(folder, result.files)
    shutil.copyfile(PAGES / PAGE, folder / PAGE)
    (folder / SCRIPTS).mkdir()
    for script in (PAGES / SCRIPTS).iterdir():
        shutil.copyfile(script, folder / SCRIPTS / script.name)
    write_json(folder / SCRIPTS / "model.json", _description(folder, result, processor))
    if runtime is None:
        write_json(folder / ADDRESSES, {role: FILES[role].url for role in DEMO_NEEDS})
        return
    for name, content in local_runtime(runtime).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())


def complete_node_folder(folder: Path, result: BuildResult, processor: Processor) -> None:
    """Let Transformers.js load a text bundle for the CPU in Node, and give it the script that tokenizes as Python."""
    _declare_files(folder, result.files)
    shutil.copyfile(PAGES / SCRIPTS / "tokens.js", folder / "tokens.js")
    write_json(folder / "tokens.json", _tokenizer_settings(processor))
    write_json(folder / "package.json", {"type": "module", "private": True})  # or Node takes the script for CommonJS


def web_notes(task: str, files: Sequence[FileReport]) -> Iterator[str]:
    for file in files:
        if objection := wasm_objection(find_precision(file.precision), file.size):
            yield f"{file.precision} will not load on wasm, only on WebGPU: {objection}."
        if file.precision not in DTYPES and pipeline_name(task):
            yield (
                f"Transformers.js has no dtype for {file.precision}. Load that file with the options "
                f'{{ dtype: "fp32", model_file_name: "{Path(file.path).stem}" }}.'
            )
    if pipeline_name(task) is None:
        yield f"Transformers.js has no pipeline for the task {task}. Load its files with onnxruntime-web."


def _declare_files(folder: Path, files: Sequence[FileReport]) -> None:
    """Declare the default dtypes and external data in config.json, since Transformers.js cannot list a folder."""
    path = folder / "config.json"
    config = read_settings(path)
    settings: dict[str, Any] = {}
    if on_wasm := _default(files, WASM):
        on_gpu = _default(files, WEBGPU) or on_wasm
        settings = {"dtype": DTYPES[on_wasm], "device_config": {WEBGPU: {"dtype": DTYPES[on_gpu]}}}
    chunks = {model.name: len(data_files(model)) for model in sorted((folder / "onnx").glob("*.onnx"))}
    settings["use_external_data_format"] = {name: count for name, count in chunks.items() if count}
    write_json(path, {**config, "transformers.js_config": settings})  # replaces the source's, which named other files


def _default(files: Sequence[FileReport], device: str) -> str | None:
    return default_precision({file.precision: file.passed for file in files}, device)


def _checksum(path: Path) -> dict[str, int]:
    """Return a file's size and CRC-32, which a page can compute while downloading. SHA-256 would need HTTPS."""
    crc = 0
    with path.open("rb") as file:
        for block in iter(functools.partial(file.read, 1 << 20), b""):
            crc = zlib.crc32(block, crc)
    return {"size": path.stat().st_size, "crc32": crc}


def _tokenizer_settings(processor: Processor) -> dict[str, Any] | None:
    """Return all that `TextTokenizer` in tokens.js needs to know."""
    if processor.text_settings is None:
        return None
    decisions = processor.task.decisions(processor)
    own = {name: decisions[name] for name in ("overlap", "template") if name in decisions}
    return dataclasses.asdict(processor.text_settings) | own


def _description(folder: Path, result: BuildResult, processor: Processor) -> dict[str, Any]:
    """Return model.json for the demo page, which does not read the manifest: that is large, and a site may omit it."""
    first = _default(result.files, WASM)
    files = [
        {
            "precision": file.precision,
            "path": file.path,
            "size": file.size,
            "dtype": DTYPES.get(file.precision),
            "for_webgpu": is_for_webgpu(file.precision),
            "half": find_precision(file.precision).half,
            "fits_wasm": wasm_objection(find_precision(file.precision), file.size) is None,
        }
        for file in sorted(result.files, key=lambda file: file.precision != first)
    ]
    return {
        "name": result.source,
        "task": result.task,
        "text": _tokenizer_settings(processor),
        "decisions": processor.task.decisions(processor),
        "files": files,
        "checksums": {path.name: _checksum(path) for path in sorted((folder / "onnx").iterdir())},
    }
