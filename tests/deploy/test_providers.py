import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from tiny_models import random_chain

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.runtime import providers
from onnxpress.runtime.providers import CPU_PROVIDER, PlacedNode, check_placement
from onnxpress.runtime.session import Session

CHROMIUM = Path("/usr/lib/chromium")  # Debian's comes with Vulkan in software
needs_vulkan = pytest.mark.skipif(
    not (CHROMIUM / "vk_swiftshader_icd.json").is_file(), reason="needs Debian's Chromium"
)


@pytest.fixture
def chain(tmp_path):
    return random_chain(tmp_path / "chain.onnx")


def in_software(*arguments, driver="vk_swiftshader_icd.json"):
    settings = {
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        "VK_ICD_FILENAMES": str(CHROMIUM / driver),
        "LD_LIBRARY_PATH": str(CHROMIUM),
    }
    words = [sys.executable, *map(str, arguments)]
    return subprocess.run(words, env=os.environ | settings, capture_output=True, text=True, check=False)


@needs_vulkan
def test_webgpu_runs_floats_and_refuses_a_file_that_it_would_leave_to_the_cpu(chain, tmp_path):
    onnxpress.build(chain, tmp_path / "out", precision="fp32,int8", samples=8, calibration=False, search_seconds=0)
    done = in_software("-m", "onnxpress", "verify", tmp_path / "out", "--provider", "webgpu", "--json")
    fp32, int8 = json.loads(done.stdout)["checks"][1:3]
    assert (done.returncode, fp32["passed"], int8["passed"]) == (1, True, False)
    assert "leaves all the work of model_quantized.onnx to the CPU (3 MatMulIntegerToFloat)" in int8["note"]


@needs_vulkan
def test_what_is_left_to_the_cpu_is_listed_and_reaches_bench(chain, tmp_path):
    mixed = tmp_path / "mixed.onnx"
    onnxpress.quantize(chain, mixed, precision="int8", exclude="w0")
    script = f"""
import onnxpress, pathlib
from onnxpress.runtime.session import Session
print([node.operator for node in Session(pathlib.Path({str(mixed)!r}), ["webgpu"]).left_to_cpu() if node.is_heavy])
print(*onnxpress.bench([{str(mixed)!r}], provider="webgpu", batch_sizes=[1], seconds=0.1).notes)"""
    done = in_software("-c", script)
    assert "['MatMulIntegerToFloat', 'MatMulIntegerToFloat']" in done.stdout
    assert "leaves 2 of 3 heavy nodes" in done.stdout
    assert "leaves 2 of 3 heavy nodes" in done.stderr


@needs_vulkan
def test_a_missing_driver_is_an_error(chain):
    done = in_software("-m", "onnxpress", "bench", chain, "--provider", "webgpu", driver="none.json")
    assert done.returncode == 2
    assert "WebGPU did not start" in done.stderr


def test_no_device_is_an_error(chain, monkeypatch):
    monkeypatch.setattr(ort, "get_ep_devices", list)
    with pytest.raises(OnnxpressError, match="finds no GPU"):
        Session(chain, ["webgpu"])


def test_a_missing_plug_in_names_its_package(chain, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU_PROVIDER])
    monkeypatch.setattr(providers, "_register_webgpu", providers._register_webgpu.__wrapped__)
    with pytest.raises(OnnxpressError, match="pip install onnxruntime-ep-webgpu"):
        Session(chain, ["webgpu"])


@pytest.mark.skipif("AzureExecutionProvider" not in ort.get_available_providers(), reason="needs a second provider")
def test_a_provider_that_starts_but_takes_nothing_is_refused(chain):
    with pytest.raises(OnnxpressError, match=r"leaves all the work of chain\.onnx to the CPU"):
        Session(chain, ["azure"])
    assert Session(chain, ["cpu", "CPU"])({"x": np.ones((1, 64))})["y"].shape == (1, 64)


def test_light_nodes_neither_excuse_a_provider_nor_count_against_it():
    def check(product, light):
        return check_placement("m", ["GPU"], [PlacedNode("a", "FusedConv", product), PlacedNode("b", "Shape", light)])

    assert check("GPU", CPU_PROVIDER) == ""
    with pytest.raises(OnnxpressError, match="1 FusedConv"):
        check(CPU_PROVIDER, "GPU")


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        *(([name], "--target gpu") for name in ("CUDA", "Dml", "WebGpu")),
        *(([name], "--target portable") for name in ("CoreML", "Tensorrt", "OpenVINO", "QNN", "Unheard")),
        (["Tensorrt", "CUDA"], "--target gpu"),
    ],
)
def test_the_gpu_target_is_advised_only_for_a_provider_that_has_its_operators(names, advice):
    asked = [f"{name}ExecutionProvider" for name in names]
    left, taken = PlacedNode("a", "MultiHeadAttention", CPU_PROVIDER), PlacedNode("b", "MatMul", asked[0])
    with pytest.raises(OnnxpressError) as refusal:
        check_placement("m", asked, [left])
    for message in (str(refusal.value), check_placement("m", asked, [left, taken])):
        assert advice in message and message.count("--target") == 1


@pytest.fixture
def preloading_anew(monkeypatch):
    monkeypatch.setattr(providers, "_preload_cuda", providers._preload_cuda.__wrapped__)


@pytest.mark.parametrize("name", ["cuda", "CUDAExecutionProvider"])
def test_cuda_gets_pips_libraries_and_full_fp32(chain, monkeypatch, capsys, preloading_anew, name):
    available, asked, real = [CPU_PROVIDER], [], ort.InferenceSession

    def preload():
        print("Failed to load libcufft")
        available.append("CUDAExecutionProvider")

    def on_the_cpu(source, options, providers, **others):
        asked.extend(providers)
        return real(source, options, providers=[CPU_PROVIDER], **others)

    monkeypatch.setattr(ort, "preload_dlls", preload)
    monkeypatch.setattr(ort, "get_available_providers", lambda: available)
    monkeypatch.setattr(ort, "InferenceSession", on_the_cpu)
    with pytest.raises(OnnxpressError, match="CUDAExecutionProvider did not start"):
        Session(chain, [name])
    assert asked == [("CUDAExecutionProvider", {"use_tf32": "0"})]
    assert tuple(capsys.readouterr()) == ("", "Failed to load libcufft\n")


def test_without_cuda_the_message_removes_the_cpu_build_first(chain, monkeypatch, preloading_anew):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU_PROVIDER])
    with pytest.raises(OnnxpressError, match=r"pip uninstall -y onnxruntime .*pip install .onnxruntime-gpu\[cuda"):
        Session(chain, ["cuda"])
