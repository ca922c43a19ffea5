"""Watch one call of a module, to see which inputs reach its outputs and which tables they index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onnxpress.runtime.tensors import Array

_PLAIN_FACTS = (torch.device, torch.dtype, str)  # the same on every call, so asking for one does not read the input


@dataclass(frozen=True)
class Uses:
    read: frozenset[str]
    table_rows: Mapping[str, int]
    pad_ids: Mapping[str, int]  # the padding_idx of those tables
    weight_bytes: int  # of the parameters that the call touched


def watch_call(module: torch.nn.Module, example: Mapping[str, Array]) -> Uses:
    """Run `module`, which takes a dict and returns a tuple, and record how it uses each input."""
    inputs = {name: torch.tensor(array) for name, array in example.items()}
    with torch.no_grad(), _Watcher(inputs) as watcher:
        results = module(dict(inputs))
    read = watcher.escaped | watcher.behind(results)
    return Uses(frozenset(read), watcher.table_rows, watcher.pad_ids, sum(watcher.weights.values()))


class _Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._inputs = inputs
        # Keyed by tensor id. A reused id only makes an input seem read, which is safe.
        self._sources = {id(tensor): frozenset([name]) for name, tensor in inputs.items()}
        self.escaped: set[str] = set()  # inputs that reached a Python value or an in-place operation
        self.table_rows: dict[str, int] = {}
        self.pad_ids: dict[str, int] = {}
        self.weights: dict[int, int] = {}

    def behind(self, values: Any) -> frozenset[str]:
        return frozenset(name for tensor in _tensors(values) for name in self._sources.get(id(tensor), ()))

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, sources = function(*args, **kwargs), self.behind((args, kwargs))
        name, made = getattr(function, "__name__", ""), list(_tensors(result))
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i") or "out" in kwargs
        if in_place or not (made or isinstance(result, _PLAIN_FACTS)):
            self.escaped |= sources
        self._sources |= {id(tensor): sources for tensor in made}
        touched = (item for item in _tensors((args, kwargs)) if isinstance(item, torch.nn.Parameter) and made)
        self.weights |= {id(item): item.nbytes for item in touched}
        if name in ("embedding", "embedding_bag") and function.__module__ == "torch.nn.functional":
            self._note_table(args[0], args[1], kwargs.get("padding_idx"))
        return result

    def _note_table(self, indices: torch.Tensor, table: torch.Tensor, pad_id: int | None) -> None:
        for name in self.behind(indices):
            given = self._inputs[name]
            if given.numel() == indices.numel() and torch.equal(*(_sorted(item) for item in (given, indices))):
                self.table_rows[name] = min(len(table), self.table_rows.get(name, len(table)))
                self.pad_ids |= {} if pad_id is None else {name: pad_id}


def _sorted(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten and sort `tensor`, so that indices compare equal after a cast, a reshape or a transposition."""
    return tensor.flatten().long().sort().values


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _tensors((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
