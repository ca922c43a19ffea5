"""Read and write onnxpress.json, which says what a bundle holds, how it was made, and how to feed it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from onnxpress.disk.files import way_out
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.shape_limits import ShapeLimit

MANIFEST = "onnxpress.json"
PAGE, SCRIPTS = "index.html", "demo"  # of a web bundle
FORMAT_VERSION = 3
_TEXT_SUFFIXES = (".json", ".txt", ".jinja", ".md", ".html", ".css", ".js", ".mjs")


@dataclass(frozen=True)
class ModelEntry:
    """One of the bundle's ONNX files."""

    path: str
    budget: float
    reference_db: float | None  # the signal-to-error ratio against the reference answers, at build time
    passed: bool | None  # this and `reference_db` are None if the build did not check the file
    pruned: bool = False  # pruned on one kind of data, so its answers on other kinds may be far from the original's
    # Padding changes the order of its sums, which can flip a rounded activation. `load` gives it one text at a time.
    depends_on_batch: bool = False
    why_not_fused: str = "the bundle is older than the fused engine; build it again"  # empty if it has programs
    fused_reference_db: float | None = None


@dataclass(frozen=True)
class Manifest:
    source: str
    revision: str | None
    task: str
    text: TextSettings | None
    hashes: dict[str, str]  # SHA-256 of every other file
    # An exporter writes the fields above, which are all that a processor needs. The end of the build adds the rest.
    target: str = ""
    models: dict[str, ModelEntry] = field(default_factory=dict)  # by precision, in the order asked for
    # Kept for people and for `build --plan`. Running a bundle reads none of these four.
    options: dict[str, Any] = field(default_factory=dict)
    plans: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    answers: AnswerSettings = field(default_factory=AnswerSettings)  # written by the exporter
    limits: Sequence[ShapeLimit] = ()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1, default=str) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        found = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise OnnxpressError(f"{folder} {found}, so it is not a bundle. Give a folder that `onnxpress build` wrote.")
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise OnnxpressError(
                f"{folder} is in bundle format {content['format_version']}, and this onnxpress reads up to "
                f"{FORMAT_VERSION}. Upgrade onnxpress."
            )
        content = _from_format_1(content) if content["format_version"] == 1 else content
        content = _from_format_2(content) if content["format_version"] <= 2 else content
        fields = {item.name: content[item.name] for item in dataclasses.fields(Manifest)}
        fields["text"] = content["text"] and _known(TextSettings, content["text"])
        fields["answers"] = _known(AnswerSettings, content["answers"])
        fields["models"] = {precision: _known(ModelEntry, model) for precision, model in content["models"].items()}
        fields["limits"] = tuple(_known(ShapeLimit, limit) for limit in content["limits"])
        manifest = Manifest(**fields)
        for name in (*manifest.hashes, *(model.path for model in manifest.models.values())):
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name or ":" in name:
                raise ValueError(f"{name} is outside the bundle")
    except OSError as error:
        raise OnnxpressError(f"Cannot read {path}: {error.strerror}. {way_out(error)}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OnnxpressError(f"{path} is damaged ({first_line(error)}). Copy or build the bundle again.") from error
    return manifest


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a format 1 manifest, with settings that preserve the bundle's answers."""
    text = content["text"]
    if text and text.get("chat_prompt") is not None:  # its template was rendered once, around "{text}"
        pieces = {"pieces": text["chat_prompt"].split("{text}")}
        text = text | {"chat_template": "{{ pieces | join(messages[-1].content) }}", "chat_variables": pieces}
    unread = ["do_sample", "stop_strings", "repetition_penalty", "no_repeat_ngram_size"]
    unread += ["min_length", "min_new_tokens", "forced_eos_token_id"]
    return content | {"text": text, "answers": {"reads_whole": False, "not_followed": unread}}


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a format 2 manifest. Its int files depend on the batch, except on cpu, where attention skips padding."""
    models = {
        precision: model | {"depends_on_batch": content["target"] != "cpu" and precision.startswith("int")}
        for precision, model in content["models"].items()
    }
    return content | {"models": models, "limits": []}


def _known(kind: type, content: Mapping[str, Any]) -> Any:
    """Build a dataclass, ignoring unknown keys. That is safe, since a key that changes answers bumps the format."""
    return kind(**{item.name: content[item.name] for item in dataclasses.fields(kind) if item.name in content})


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_hash(path: Path, digest: str) -> bool:
    """Check a file's SHA-256. A text file may have either line ending, since Git converts them on Windows."""
    if not path.is_file():
        return False
    if file_hash(path) == digest:
        return True
    if path.suffix not in _TEXT_SUFFIXES:
        return False
    plain = path.read_bytes().replace(b"\r\n", b"\n")
    return any(hashlib.sha256(text).hexdigest() == digest for text in (plain, plain.replace(b"\n", b"\r\n")))


def hash_files(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in files}
