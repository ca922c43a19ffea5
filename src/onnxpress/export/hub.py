"""Find a model's folder, downloading what is needed of it if it is on the Hub."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub import errors as hub_errors

from onnxpress.disk.files import disk_failure, way_out
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.hub_weights import download_one_by_one
from onnxpress.export.source import SourceOptions
from onnxpress.json_files import read_json

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "[0-9]*/model.safetensors"]
_PICKLES = ["pytorch_model*.bin", "[0-9]*/pytorch_model.bin"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


@dataclass(frozen=True)
class Checkpoint:
    options: SourceOptions
    folder: Path  # with its settings; the weights are there after `fetch_weights`
    on_hub: bool

    @property
    def name(self) -> str:
        return self.options.model if self.on_hub else self.folder.resolve().name

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.on_hub else None

    @property
    def config(self) -> dict[str, Any]:
        if not isinstance(config := read_json(self.folder / "config.json"), dict):
            raise OnnxpressError(
                f"The config.json of {self.options.model} is not a model's config. Save the model again."
            )
        return config

    def licence(self) -> dict[str, str]:
        """The `license` keys of the model's own card. Empty if it has none, or the card is out of reach."""
        try:
            card = self.folder / "README.md"
            if self.on_hub:  # apart from the settings, so that a cache without the card still builds offline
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

    def fetch_weights(self) -> None:
        if self.on_hub:
            self._download_weights([*_WEIGHTS, *(["*.py"] * self.options.trust_remote_code)])
        needs_pickles = not any(self.folder.glob("model*.safetensors"))
        if needs_pickles and not self.options.allow_pickle:
            raise OnnxpressError(
                f"{self.options.model} has no model.safetensors. If its weights are in pytorch_model.bin and you "
                "trust where it came from, pass --allow-pickle."
            )
        if self.on_hub and self.options.allow_pickle:
            self._download_weights(_PICKLES[not needs_pickles :])

    def _download_weights(self, patterns: list[str]) -> None:
        with _explained(self.name, self.revision):
            download_one_by_one(self.name, self.folder, patterns, _OTHER_RUNTIMES)
        _download(self.name, self.revision, patterns)


def find_checkpoint(options: SourceOptions) -> Checkpoint:
    checkpoint = find_files(options)
    if not (checkpoint.folder / "config.json").is_file():
        raise OnnxpressError(f"{options.model} has no config.json. Give a model that `save_pretrained` wrote.")
    return checkpoint


def find_files(options: SourceOptions) -> Checkpoint:
    path = Path(options.model).expanduser()
    if path.is_dir():
        if options.revision:
            raise OnnxpressError(f"--revision is for models on the Hub, and {path} is a folder. Leave it out.")
        checkpoint = Checkpoint(options, path, on_hub=False)
    elif path.exists():
        raise OnnxpressError(f"{path} is a file, but not an .onnx file. Give the model's folder, or its id on the Hub.")
    else:
        checkpoint = Checkpoint(options, _download(options.model, options.revision, _SETTINGS), on_hub=True)
    return checkpoint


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
