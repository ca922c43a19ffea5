"""Load a module's weights from safetensors or from what torch.save wrote, every key accounted for."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.modules.code_file import importable

_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.")  # of parallel training, and of torch.compile
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
_LISTED = 8

_Weights = dict[str, torch.Tensor]


def load_weights(module: torch.nn.Module, path: Path, allow_pickle: bool) -> list[str]:
    """Load the weights at `path` into `module`, and return notes on what was assumed."""
    wanted = module.state_dict(keep_vars=True)
    found, notes = _state_dict(read_saved(path, allow_pickle), path)
    found = _renamed(found, set(wanted))
    # Older versions of a library saved buffers that newer ones work out, such as position_ids.
    computed = sorted(found.keys() & (dict(module.named_buffers()).keys() - wanted.keys()))
    notes += [f"The module computes {_listed(computed)} itself, so the saved values were not used."] * bool(computed)
    loaded = {id(wanted[key]) for key in found.keys() & wanted.keys()}  # safetensors holds one of a tied pair
    faults = {
        "Missing from the file": [key for key, tensor in wanted.items() if id(tensor) not in loaded],
        "Not in the module": [key for key in found if key not in wanted and key not in computed],
        "Of another shape": [
            f"{key} is {list(found[key].shape)} in the file and {list(tensor.shape)} in the module"
            for key, tensor in wanted.items()
            if key in found and isinstance(tensor, torch.Tensor) and found[key].shape != tensor.shape
        ],
    }
    if any(faults.values()):
        listed = " ".join(f"{fault}: {_listed(keys)}." for fault, keys in faults.items() if keys)
        raise OnnxpressError(f"{path.name} does not fit {type(module).__name__}. {listed} Check --init and --weights.")
    module.load_state_dict({key: found[key] for key in found.keys() & wanted.keys()}, strict=False)
    return notes


def read_saved(path: Path, allow_pickle: bool) -> Any:
    if not path.is_file():
        raise OnnxpressError(f"There is no file {path}. Give a .safetensors file, or a state dict that torch saved.")
    try:
        if _is_safetensors(path):
            return safetensors.torch.load_file(path)
        if _is_torchscript(path):
            if not allow_pickle:
                raise _needs_consent(path, "is TorchScript, which holds code")
            return torch.jit.load(path, map_location="cpu")
        with importable(Path.cwd()), importable(path.absolute().parent):  # where a pickle's classes are likely to be
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except OnnxpressError:
        raise
    except Exception as error:  # a damaged file can fail anywhere
        named = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise _needs_consent(path, f"holds a pickled {named[1]}, and loading that can run code") from error
        if isinstance(error, AttributeError | ImportError):
            raise OnnxpressError(
                f"{path.name} needs a class that cannot be imported ({first_line(error)}). Save the model's "
                "state_dict() instead, and give that as --weights with file.py:Class."
            ) from error
        cause = "not a file of weights" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise OnnxpressError(f"Cannot read {path} ({cause}). Check that it is whole, or save it again.") from error


def _needs_consent(path: Path, why: str) -> OnnxpressError:
    return OnnxpressError(f"{path.name} {why}. If you trust where it came from, pass --allow-pickle.")


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{" and not zipfile.is_zipfile(path)


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _state_dict(saved: Any, path: Path) -> tuple[_Weights, list[str]]:
    if isinstance(saved, torch.nn.Module):
        return dict(saved.state_dict()), []
    if _is_weights(saved):
        return dict(saved), []
    parts = saved.items() if isinstance(saved, Mapping) else ()
    nested = [key for key, part in parts if isinstance(part, torch.nn.Module) or _is_weights(part)]
    chosen = nested if len(nested) == 1 else [key for key in _NESTS if key in nested][:1]
    if not chosen:
        held = f"several: {', '.join(map(str, nested))}" if nested else "none"
        raise OnnxpressError(
            f"{path.name} should hold one state dict, and holds {held}. Save model.state_dict() alone."
        )
    note = f"The weights are those under {chosen[0]!r}, of {', '.join(map(repr, nested))}."
    return _state_dict(saved[chosen[0]], path)[0], [note] * (len(nested) > 1)


def _is_weights(saved: Any) -> bool:
    return (
        isinstance(saved, Mapping)
        and bool(saved)
        and all(isinstance(key, str) and isinstance(item, torch.Tensor) for key, item in saved.items())
    )


def _renamed(found: _Weights, wanted: set[str]) -> _Weights:
    """Strip a wrapper's prefix, such as "module.", from the keys if more of them match `wanted` that way."""
    bare = {_WRAPPERS.sub("", key): tensor for key, tensor in found.items()}
    holder = next(iter(bare), "").partition(".")[0] + "."
    inner = {key.removeprefix(holder): tensor for key, tensor in bare.items()}
    choices = [found, bare, *([inner] if all(key.startswith(holder) for key in bare) else [])]
    return max(choices, key=lambda choice: len(choice.keys() & wanted))


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(keys[:_LISTED]) + (f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else "")
