"""From one vector a token to one a text, as a sentence-transformers folder or --pooling describes."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from onnxpress.errors import OnnxpressError
from onnxpress.json_files import read_json, write_json

# In the order in which sentence-transformers joins them.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


def pool(hidden: torch.Tensor, mask: torch.Tensor, modes: Sequence[str]) -> torch.Tensor:
    weights = mask.unsqueeze(-1).to(hidden.dtype)
    count = weights.sum(1).clamp(min=1e-9)
    numbers = torch.arange(1, mask.shape[1] + 1)
    parts = []
    for mode in modes:
        if mode == "cls":
            parts.append(hidden[:, 0])
        elif mode in ("last", "lasttoken"):
            parts.append(last_real(hidden, mask))
        elif mode == "max":
            parts.append(torch.where(mask.unsqueeze(-1).bool(), hidden, -1e9).amax(1))
        elif mode == "weightedmean":
            parts.append(
                (hidden * weights * numbers[:, None]).sum(1) / (weights * numbers[:, None]).sum(1).clamp(min=1e-9)
            )
        else:  # as a product, the sum needs no masked copy of every token
            total = (mask.unsqueeze(1).to(hidden.dtype) @ hidden).squeeze(1)
            parts.append(total / (count if mode == "mean" else count.sqrt()))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def last_real(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return values[torch.arange(mask.shape[0]), (mask * torch.arange(1, mask.shape[1] + 1)).argmax(1)]


class _Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


def sentence_modules(folder: Path, allow_pickle: bool) -> tuple[list[str], torch.nn.Module]:
    """The folder's pooling modes, and the modules that follow pooling. No modes if it has no modules.json."""
    modes: list[str] = []
    after = torch.nn.Sequential()
    for name, path in _modules(folder):
        if name == "Pooling":
            modes = _stated_modes(read_json(path / "config.json"))
            if not modes or set(modes) - set(_MODES.values()):
                raise OnnxpressError(f"The pooling {modes} in {path.name} is not supported. Choose one with --pooling.")
        elif name == "Dense":
            after.extend(_dense(path, allow_pickle))
        elif name == "Normalize":
            after.append(_Normalize())
        elif name != "Transformer" or path != folder:
            raise OnnxpressError(
                f"The sentence-transformers module {name} in {path.name} is not supported: only a Transformer at "
                "the folder's top, Pooling, Dense and Normalize are."
            )
    return modes, after


def write_sentence_files(
    folder: Path, bundle: Path, pooling: str | None, usual: str, width: int, allow_pickle: bool
) -> None:
    """What sentence-transformers and text-embeddings-inference need to pool for themselves, as the graph does.

    `pooling` is the user's choice, and `usual` applies if neither they nor the folder make one.
    Modules and pooling are spelled as sentence-transformers 2 did, since every version of both reads that.
    """
    if pooling == "pooler":  # they have no such pooling
        return
    for name in ("sentence_bert_config.json", "config_sentence_transformers.json"):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, bundle / name)
    modules = _modules(folder) or [("Transformer", folder)]
    if all(name != "Pooling" for name, _ in modules):
        modules.insert(1, ("Pooling", folder / "1_Pooling"))
    listed = []
    for index, (name, path) in enumerate(modules):
        place = f"{index}_{name}" if path != folder else ""
        listed.append({"idx": index, "name": str(index), "path": place, "type": f"sentence_transformers.models.{name}"})
        if name == "Pooling":
            own = read_json(path / "config.json") if (name, path) in _modules(folder) else {}
            write_json(bundle / place / "config.json", _pooling_config(own, pooling or (None if own else usual), width))
        elif name == "Dense":
            write_json(bundle / place / "config.json", read_json(path / "config.json"))
            weights = {f"linear.{key}": value for key, value in _dense(path, allow_pickle)[0].state_dict().items()}
            (bundle / place / "model.safetensors").write_bytes(safetensors.torch.save(weights))
    write_json(bundle / "modules.json", listed)


def _pooling_config(own: dict[str, Any], pooling: str | None, width: int) -> dict[str, Any]:
    modes = ["lasttoken" if pooling == "last" else pooling] if pooling else _stated_modes(own)
    if modes != [mode for mode in _MODES.values() if mode in modes]:  # the old spelling cannot give an order
        return own
    flags = {key: mode in modes for key, mode in _MODES.items()}
    return {"word_embedding_dimension": width, **flags, "include_prompt": own.get("include_prompt", True)}


def _stated_modes(config: dict[str, Any]) -> list[str]:
    stated = config.get("pooling_mode") or [mode for key, mode in _MODES.items() if config.get(key)]
    return [stated] if isinstance(stated, str) else list(stated)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    listed = read_json(folder / "modules.json") if (folder / "modules.json").is_file() else []
    for module in listed:
        if ".." in Path(module["path"]).parts or Path(module["path"]).is_absolute():
            raise OnnxpressError(f"modules.json names {module['path']}, which is outside the model's folder.")
    return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]


def _dense(path: Path, allow_pickle: bool) -> list[torch.nn.Module]:
    config = read_json(path / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise OnnxpressError(f"The activation {activation} in {path.name} is not supported.")
    if (path / "model.safetensors").is_file():
        weights = safetensors.torch.load_file(path / "model.safetensors")
    elif allow_pickle:
        weights = torch.load(path / "pytorch_model.bin", map_location="cpu", weights_only=True)
    else:
        raise OnnxpressError(f"{path.name} has no model.safetensors. If you trust its pickle, pass --allow-pickle.")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return [linear, getattr(torch.nn, activation)()]
