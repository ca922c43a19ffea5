import shutil
from types import SimpleNamespace

import pytest
from made_up_bundles import KINDS, save_bundle
from tiny_models import chain_data, random_chain, snapshot

import onnxpress


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return random_chain(tmp_path_factory.mktemp("source") / "model.onnx", layers=2)


@pytest.fixture(scope="session")
def bundles(model, tmp_path_factory):
    """An old bundle, and a new one that has other files."""
    root = tmp_path_factory.mktemp("bundles")
    return [onnxpress.build(model, root / name, precision=name, data=chain_data()).bundle for name in ("fp16", "fp32")]


@pytest.fixture(scope="session")
def made_up(tmp_path_factory):
    return {kind: save_bundle(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture
def old(bundles, tmp_path):
    return shutil.copytree(bundles[0], tmp_path / "out")


@pytest.fixture(params=["build", "quantize", "optimize"])
def job(request, model, bundles, tmp_path):
    """A command that writes into `folder`, and a function that puts an earlier output there and nothing else."""
    folder, is_build = tmp_path / "out", request.param == "build"
    output = folder if is_build else folder / "model.onnx"

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(bundles[0] if is_build else bundles[0] / "onnx", folder)
        if not is_build:
            (folder / "model_fp16.onnx").rename(output)
        return snapshot(folder)

    return SimpleNamespace(
        words=[request.param, model, *(["--samples", 8, "-o"] if is_build else []), output],
        call=lambda **more: getattr(onnxpress, request.param)(
            model, output, **{"samples": 8} if is_build else {}, **more
        ),
        folder=folder,
        reset=reset,
    )
