"""Find and configure ONNX Runtime's execution providers, and check which nodes fall back to the CPU."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from onnxpress.errors import OnnxpressError, first_line

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
WEBGPU_PROVIDER = "WebGpuExecutionProvider"

_NEED_CUDA_LIBRARIES = ("cuda", "tensorrt")
# These have ONNX Runtime's fused operators, such as MultiHeadAttention, which the gpu target writes.
_RUN_THE_GPU_TARGET = frozenset({CUDA_PROVIDER, "DmlExecutionProvider", WEBGPU_PROVIDER})
# By default CUDA rounds the inputs of fp32 matmuls to ten bits (TF32), and a good fp32 file would fail its checks.
_OPTIONS = {CUDA_PROVIDER: {"use_tf32": "0"}}

# Parts of the names of matmuls, convolutions and attention, in all their fused and quantized forms.
_HEAVY = ("MatMul", "Gemm", "Einsum", "Conv", "Attention", "LSTM", "GRU", "RNN", "MoE")
_REGISTERING = threading.Lock()


class UnloadableError(OnnxpressError):
    """One ONNX file cannot run with the requested providers, though another file might."""


@dataclass(frozen=True)
class PlacedNode:
    """A node, after ONNX Runtime's own fusions, and the provider that runs it."""

    name: str
    operator: str
    provider: str

    @property
    def is_heavy(self) -> bool:
        return any(part in self.operator for part in _HEAVY)


def find_provider(name: str) -> str:
    """Return the full provider name for a short one, such as `cuda` or `webgpu`."""
    if _short(name) in _NEED_CUDA_LIBRARIES:
        _preload_cuda()  # first, since a CUDA provider that is a plug-in is listed only once its libraries load
    available: list[str] = ort.get_available_providers()
    for provider in (*available, WEBGPU_PROVIDER):
        if _short(name) == _short(provider):
            return provider
    way_out = (
        "The CPU and CUDA builds overwrite each other's files, so run both: pip uninstall -y onnxruntime "
        'onnxruntime-gpu; pip install "onnxruntime-gpu[cuda,cudnn]"'
        if _short(name) == "cuda"
        else "Uninstall onnxruntime and install a build that has it; or use webgpu, which is a plug-in."
    )
    raise OnnxpressError(f"This ONNX Runtime has no provider {name!r}, only {', '.join(available)}. {way_out}")


def is_cpu_only(names: Sequence[str]) -> bool:
    """Whether no provider but the CPU's is named. The names may be short or full."""
    return set(map(find_provider, names)) <= {CPU_PROVIDER}


def configure(options: ort.SessionOptions, providers: Sequence[str]) -> list[tuple[str, dict[str, str]]] | None:
    """Set `options` up for `providers`, and return InferenceSession's `providers` argument: None for a plug-in."""
    if set(providers) != {CPU_PROVIDER}:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    device = _webgpu_device() if WEBGPU_PROVIDER in providers else None
    if device is None:
        return [(provider, _OPTIONS.get(provider, {})) for provider in providers]
    if list(providers) not in ([WEBGPU_PROVIDER], [WEBGPU_PROVIDER, CPU_PROVIDER]):
        raise OnnxpressError("The webgpu plug-in cannot share a model with other providers. Name it alone.")
    options.add_provider_for_devices([device], {})
    return None


def placement(session: ort.InferenceSession) -> list[PlacedNode]:
    """Return every node with its provider, including the nodes of subgraphs."""
    return [
        PlacedNode(node.name, node.op_type, part.ep_name)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]


def check_placement(model: str, providers: Sequence[str], nodes: Sequence[PlacedNode]) -> str:
    """Check for silent CPU fallback. Raises if all heavy nodes fall back, and returns a warning if only some do."""
    asked = " or ".join(provider for provider in providers if provider != CPU_PROVIDER)
    heavy = [node for node in nodes if node.is_heavy]
    work = heavy or nodes
    left = Counter(node.operator for node in work if node.provider == CPU_PROVIDER)
    listed = ", ".join(f"{count} {operator}" for operator, count in left.most_common(6))
    way_out = (
        "For a GPU, build with --target gpu"
        if _RUN_THE_GPU_TARGET.intersection(providers)
        else "For standard operators alone, build with --target portable --precision fp32"
    )
    if work and left.total() == len(work):
        raise UnloadableError(
            f"{asked} started, but leaves all the work of {model} to the CPU ({listed}). "
            f"{way_out}; or leave out --provider."
        )
    if heavy and left:
        return f"{asked} leaves {left.total()} of {len(heavy)} heavy nodes of {model} to the CPU ({listed}). {way_out}."
    return ""


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


@functools.cache
def _preload_cuda() -> None:
    """Load the CUDA and cuDNN libraries that pip installed, which the system's loader would not find."""
    with contextlib.redirect_stdout(sys.stderr):  # it prints what it cannot load, which would spoil --json
        ort.preload_dlls()


def _webgpu_device() -> Any:
    """Register the WebGPU plug-in and return its device, or return None if ONNX Runtime has WebGPU already."""
    with _REGISTERING:
        if not _register_webgpu():
            return None
    device = next((device for device in ort.get_ep_devices() if device.ep_name == WEBGPU_PROVIDER), None)
    if device is None:
        raise OnnxpressError(
            "The webgpu plug-in finds no GPU. Check the graphics driver (on Linux, libvulkan.so.1 too), or leave out "
            "--provider."
        )
    return device


@functools.cache
def _register_webgpu() -> bool:
    if WEBGPU_PROVIDER in ort.get_available_providers():  # built in, or registered by the caller
        return False
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError as error:
        raise OnnxpressError("The provider webgpu is a plug-in. Run: pip install onnxruntime-ep-webgpu") from error
    try:
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise OnnxpressError(
            f"ONNX Runtime {ort.__version__} cannot use the webgpu plug-in ({first_line(error)}). Upgrade both: "
            "pip install --upgrade onnxruntime onnxruntime-ep-webgpu"
        ) from error
    return True
