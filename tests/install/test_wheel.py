import configparser
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import onnxpress

ROOT = Path(__file__).parents[2]


def build(target, source, folder):
    words = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", folder]
    subprocess.run(words, cwd=source, check=True)
    return next(folder.iterdir())


def wheel_of(project, folder):
    """Built from the sdist, so that a file which either leaves out is missed."""
    with tarfile.open(build("sdist", project, folder / "sdist")) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)  # it came with Python 3.11.4
        sdist.extractall(folder / "source")
    with zipfile.ZipFile(build("wheel", next((folder / "source").iterdir()), folder / "wheel")) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return wheel_of(ROOT, tmp_path_factory.mktemp("dist"))


def test_the_light_install_holds_the_same_code(wheel, tmp_path):
    light = wheel_of(ROOT / "runtime", tmp_path)
    code = {name: content for name, content in wheel.items() if ".dist-info/" not in name}
    assert code.items() <= light.items()
    assert f"onnxpress_runtime-{onnxpress.__version__}.dist-info/METADATA" in light


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    """The folder is the measure, not git: a file that .gitignore hides would be missing from both git and the wheel."""
    source = ROOT / "src"
    expected = {
        path.relative_to(source).as_posix()
        for path in (source / "onnxpress").rglob("*")
        if path.is_file() and path.parent.name != "__pycache__" and path.name != ".DS_Store"
    }
    assert {name for name in wheel if ".dist-info/" not in name} == expected
    assert {".html", ".md", ".css", ".js", ".toml", ".jpg", ".flac", ".typed"} <= {Path(n).suffix for n in expected}


def test_the_wheel_has_the_command_and_the_licence(wheel, project):
    info = f"onnxpress-{onnxpress.__version__}.dist-info"
    entry_points = configparser.ConfigParser()
    entry_points.read_string(wheel[f"{info}/entry_points.txt"].decode())
    assert dict(entry_points["console_scripts"]) == {"onnxpress": "onnxpress.cli:main"}
    assert wheel[f"{info}/licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
