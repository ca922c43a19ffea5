"""Find a model's folder, downloading what is needed of it if it is on the Hub."""

from __future__ import annotations

import contextlib
import glob
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub import errors as hub_errors

from onnxpress.disk.files import disk_failure, way_out
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.checkpoints.safetensors_index import weight_files
from onnxpress.export.hub_weights import download_one_by_one, listed_files
from onnxpress.export.source import SourceOptions
from onnxpress.json_files import read_json

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja"]
ADAPTER_CONFIG = "adapter_config.json"
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


@dataclass(frozen=True)
class Adapter:
    """The PEFT adapter and the base model that a merged checkpoint was made from."""

    own: Checkpoint
    base: Checkpoint
    load_unmerged: Callable[[], Any]  # the base model with the adapter's layers in it, as PEFT loads them


@dataclass(frozen=True)
class Checkpoint:
    options: SourceOptions
    folder: Path  # has the config files; the weights are there after `fetch_weights`
    on_hub: bool
    tokenizer: Checkpoint | None = None  # from --tokenizer
    adapter: Adapter | None = None  # set if this checkpoint was merged from an adapter
    temporary: tempfile.TemporaryDirectory[str] | None = None  # it removes `folder` once nothing refers to it

    @property
    def name(self) -> str:
        if self.adapter is not None:
            return self.adapter.own.name
        return self.options.model if self.on_hub else self.folder.resolve().name

    @property
    def revision(self) -> str | None:
        return self.adapter.own.revision if self.adapter else self.folder.name if self.on_hub else None

    @property
    def config(self) -> dict[str, Any]:
        if not isinstance(config := read_json(self.folder / "config.json"), dict):
            raise OnnxpressError(
                f"The config.json of {self.options.model} is not a model's config. Save the model again."
            )
        return config

    def licence(self) -> dict[str, str]:
        """Return the `license` keys of the model card, or nothing if it has none or cannot be fetched."""
        if self.adapter is not None:
            return self.adapter.own.licence()
        try:
            card = self.folder / "README.md"
            if self.on_hub:  # downloaded separately, so that a cache without the card still builds offline
                with _explained(self.name, self.revision):
                    card = Path(huggingface_hub.hf_hub_download(self.name, card.name, revision=self.revision))
            metadata = huggingface_hub.metadata_load(card) or {}
        except (OnnxpressError, OSError, ValueError, yaml.YAMLError):
            return {}
        stated = {key: metadata.get(key) for key in ("license", "license_name", "license_link")}
        found = {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in stated.items()
        }
        licence = {key: value for key, value in found.items() if isinstance(value, str) and value}
        if not (link := licence.get("license_link", "https://")).startswith(("https://", "http://")):
            del licence["license_link"]  # it names a file beside the card, which the bundle does not have
            if self.on_hub:
                licence["license_link"] = f"https://huggingface.co/{self.name}/blob/{self.revision}/{link}"
        return licence if "license" in licence else {}

    def has_file(self, name: str) -> bool:
        """Whether the model has the file `name`, in its folder or not yet downloaded from the Hub."""
        return (self.folder / name).is_file() or (self.on_hub and name in listed_files(self.name, self.folder))

    def fetch_weights(self) -> None:
        names, code = weight_files(self.folder), ["*.py"] * self.options.trust_remote_code
        self.download(["model.safetensors", *map(glob.escape, names), "[0-9]*/model.safetensors", *code])
        missing = [name for name in weight_files(self.folder) if not (self.folder / name).is_file()]
        if missing and missing != ["model.safetensors"]:
            raise OnnxpressError(f"{self.options.model} lacks {missing[0]}, which its index names. Fetch it again.")
        if missing and not self.options.allow_pickle:
            raise OnnxpressError(
                f"{self.options.model} has no model.safetensors. If its weights are in pytorch_model.bin and you "
                "trust where it came from, pass --allow-pickle."
            )
        if self.options.allow_pickle:
            pickles = weight_files(self.folder, "pytorch_model.bin") if missing else []
            self.download([*map(glob.escape, pickles), "[0-9]*/pytorch_model.bin"])

    def download(self, patterns: list[str]) -> None:
        if not self.on_hub:
            return
        with _explained(self.name, self.revision):
            download_one_by_one(self.name, self.folder, patterns, _OTHER_RUNTIMES)
        _download(self.name, self.revision, patterns)


def find_files(options: SourceOptions) -> Checkpoint:
    path = Path(options.model).expanduser()
    if path.is_dir():
        if options.revision:
            raise OnnxpressError(f"--revision is for models on the Hub, and {path} is a folder. Leave it out.")
        return Checkpoint(options, path, on_hub=False)
    if path.exists():
        raise OnnxpressError(f"{path} is a file, but not an .onnx file. Give the model's folder, or its id on the Hub.")
    return Checkpoint(options, _download(options.model, options.revision, _SETTINGS), on_hub=True)


def files_of(given: Any, trust_remote_code: bool) -> Checkpoint:
    """A tokenizer's or a preprocessor's folder, from its Hub id, its path or the object itself."""
    if isinstance(given, str | os.PathLike):
        return find_files(SourceOptions(os.fspath(given), trust_remote_code=trust_remote_code))
    if not hasattr(given, "save_pretrained"):
        raise OnnxpressError(
            f"A {type(given).__name__} is no tokenizer or preprocessor. Give a Hub id, a folder or the object."
        )
    temporary = tempfile.TemporaryDirectory(prefix="onnxpress-")
    given.save_pretrained(temporary.name)
    options = SourceOptions(f"the {type(given).__name__}", trust_remote_code=trust_remote_code)
    return Checkpoint(options, Path(temporary.name), False, temporary=temporary)


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    with _explained(model, revision):
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
        )
    return Path(folder)


@contextlib.contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise OnnxpressError(f"{model!r} is no folder here, and is not a Hub id such as owner/name.") from error
    except hub_errors.GatedRepoError as error:
        raise OnnxpressError(
            f"{model} is gated. Accept its terms on huggingface.co, then sign in with `hf auth login`."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise OnnxpressError(f"{model} has no revision {revision!r}. Give a branch, a tag or a commit.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise OnnxpressError(
            f"{model} is no folder here and no model on the Hub. Check the spelling; if it is private, sign in "
            "with `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's own errors come through as they are
        if failure := disk_failure(error):
            raise OnnxpressError(
                f"Cannot keep {model} in {huggingface_hub.constants.HF_HUB_CACHE}: {failure.strerror}. "
                f"{way_out(failure)}, or set HF_HUB_CACHE to another folder."
            ) from error
        refusal = error if isinstance(error, hub_errors.HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, hub_errors.HfHubHTTPError) else None
        if status in (401, 403, 404):
            raise OnnxpressError(
                f"{model} is no folder here, and the Hub will not serve it (status {status}). Check the spelling "
                "and the revision; if it is private or gated, sign in with `hf auth login`."
            ) from error
        raise OnnxpressError(
            f"Cannot download {model}, and it is not in the cache ({first_line(error)}). Check the network "
            "connection, or give a folder that holds the model."
        ) from error
