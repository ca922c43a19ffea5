"""Run an ONNX file with onnxruntime-web in a tab of Chromium."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.graph.locations import data_files
from onnxpress.graph.ports import input_specs
from onnxpress.graph.reading import read_model
from onnxpress.runtime.tensors import Array, TensorType
from onnxpress.web.engines import WASM
from onnxpress.web.harness import Harness, PageError


class BrowserLoadError(OnnxpressError):
    pass


class BrowserSession:
    """A `Runner` in the browser. `load_ms` and `run_ms` are measured in the page, without the transfer from Python."""

    def __init__(self, harness: Harness, model: Path, device: str = WASM, threads: int | None = None) -> None:
        self.name = model.name
        chunks = data_files(model)
        folder = harness.share({path.name: path for path in (model, *chunks)})
        self.tab = harness.open("session.js")
        try:
            loaded = self.tab.call("load", folder, model.name, [path.name for path in chunks], device, threads or 0)
        except PageError as error:
            self.close()
            raise BrowserLoadError(f"onnxruntime-web cannot load {self.name}: {error}") from error
        self._types: dict[str, str] = loaded["inputs"]
        specs = input_specs(read_model(model).model)
        self.inputs: Mapping[str, TensorType] = {spec.name: TensorType(spec.dtype, spec.shape) for spec in specs}
        self.outputs: list[str] = loaded["outputs"]
        self.load_ms: float = loaded["milliseconds"]  # the runtime's start and the download included
        self.run_ms: list[float] = []  # of each call so far

    def __call__(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Run the model on the inputs that it needs from `feed`, cast to its types."""
        ran = self._send("run", feed)
        self.run_ms.append(ran["milliseconds"])
        return {name: _array(ran["outputs"][name]) for name in self.outputs}

    def time(self, feed: Mapping[str, Array], repeats: int = 1) -> list[float]:
        """Return the milliseconds of `repeats` consecutive calls, whose outputs stay in the page."""
        return list(self._send("time", feed, repeats))

    def close(self) -> None:
        self.tab.close()

    def _send(self, function: str, feed: Mapping[str, Array], *more: object) -> Any:
        if missing := [name for name in self._types if name not in feed]:
            raise OnnxpressError(f"{self.name} needs the input {', '.join(missing)}, but was given {', '.join(feed)}.")
        try:
            return self.tab.call(
                function, {name: _plain(feed[name], type) for name, type in self._types.items()}, *more
            )
        except PageError as error:
            raise OnnxpressError(f"{self.name} fails on this input: {error}") from error


def _plain(values: Array, type: str) -> dict[str, object]:
    """Encode an array as JSON for the page, with numbers in base64. onnxruntime-web uses NumPy's type names."""
    array = np.asarray(values, str if type == "string" else type)
    data = array.ravel().tolist() if type == "string" else base64.b64encode(array.tobytes()).decode()
    return {"type": type, "dims": list(array.shape), "data": data}


def _array(tensor: Mapping[str, Any]) -> Array:
    if tensor["type"] == "string":
        return np.array(tensor["data"], object).reshape(tensor["dims"])
    return np.frombuffer(bytearray(base64.b64decode(tensor["data"])), tensor["type"]).reshape(tensor["dims"])
