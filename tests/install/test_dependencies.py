import ast
import itertools
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# Where the module is named otherwise.
DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf", "pydantic_core": "pydantic", "yaml": "pyyaml"}
NOT_IMPORTED = {
    "sentencepiece",  # Transformers needs it for a checkpoint that has spiece.model and no tokenizer.json
    "python-multipart",  # Starlette needs it for uploads
}


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def versions(lines, operator):
    """The name and version of each requirement, None standing for no bound with that operator."""
    for requirement in map(Requirement, lines):
        bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == operator]
        yield canonicalize_name(requirement.name), max(bounds, default=None)


def pins(name):
    lines = (ROOT / name).read_text(encoding="utf-8").splitlines()
    return dict(versions((line for line in lines if line and not line.startswith("#")), "=="))


@pytest.fixture(scope="module")
def for_users(project):
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *(line for extra in extras.keys() - {"dev"} for line in extras[extra])]


@pytest.fixture(scope="module")
def imports():
    """Each third-party distribution that the package imports, and whether a module does so as it loads."""
    found = set()
    for path in (ROOT / "src/onnxpress").rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found |= {(alias.name.partition(".")[0], node in tree.body) for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add((node.module.partition(".")[0], node in tree.body))
    return {
        (canonicalize_name(DISTRIBUTIONS.get(module, module)), on_loading)
        for module, on_loading in found
        if module != "onnxpress" and module not in sys.stdlib_module_names
    }


def test_what_is_imported_is_what_is_declared(imports, for_users):
    assert {name for name, _ in imports} | NOT_IMPORTED == names(for_users)


def test_no_module_needs_an_extra_to_load(imports, project):
    assert {name for name, on_loading in imports if on_loading} <= names(project["dependencies"])


def test_each_lowest_version_is_the_one_that_is_pinned(for_users):
    assert set(versions(for_users, ">=")) == pins("constraints-lowest.txt").items()


def test_the_tests_get_every_extra(for_users, project):
    extras = project["optional-dependencies"]
    # timm needs a torchvision that is built for the torch in use, and the CPU build has none on every index.
    assert set(for_users) - set(extras["timm"]) <= {*project["dependencies"], *extras["dev"]}


def test_every_dependency_has_an_upper_bound(for_users):
    assert [name for name, bound in versions(for_users, "<") if bound is None] == []


def test_the_light_install_has_the_same_bounds(for_users):
    light = tomllib.loads((ROOT / "runtime/pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert {*light["dependencies"], *itertools.chain(*light["optional-dependencies"].values())} <= set(for_users)
