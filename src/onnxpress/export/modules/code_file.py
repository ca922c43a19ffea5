"""Make a module from file.py:Name. Naming the file is the user's consent to run it."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.tracing.user_lines import at_line, failing_line


def make_module(path: Path, name: str, init: Mapping[str, Any]) -> torch.nn.Module:
    """Import `path` and return its module `name`, calling `name` with `init` if that is a class or a function."""
    if not path.is_file():
        raise OnnxpressError(f"There is no file {path}. Name the model as file.py:Class, from the current folder.")
    if not name:
        raise OnnxpressError(f"Say what to build from {path.name}, as in {path.name}:MyModel.")
    with importable(path.absolute().parent):
        with _users_code(f"Importing {path.name}"):
            code = _imported(path.absolute())
        maker = getattr(code, name, None)
        if isinstance(maker, torch.nn.Module):
            if init:
                raise OnnxpressError(f"{name} is a module already, and takes no arguments. Leave out --init.")
            return maker
        if not callable(maker):
            own = [key for key, item in vars(code).items() if getattr(item, "__module__", None) == code.__name__]
            raise OnnxpressError(
                f"{path.name} has no class or function {name}. It defines: {', '.join(own) or 'none'}."
            )
        _check_arguments(maker, name, init)
        with _users_code(f"Calling {name}"):
            module = maker(**init)
    if not isinstance(module, torch.nn.Module):
        raise OnnxpressError(f"{name} gave a {type(module).__name__}. Name something that makes a torch.nn.Module.")
    return module


@contextlib.contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Let code import its neighbours, as a script can, without leaving __pycache__ among the user's files."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))


def _imported(path: Path) -> ModuleType:
    # Under a name of its own, so that a file called tokenizers.py hides no library. A file in a package keeps the
    # package, for its relative imports.
    packages, root = list[str](), path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        packages, root = [root.name, *packages], root.parent
    spec = importlib.util.spec_from_file_location(".".join([*packages, f"_onnxpress_{path.stem}"]), path)
    assert spec is not None and spec.loader is not None
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses and Transformers look it up
    with importable(root):
        spec.loader.exec_module(code)
    return code


def _check_arguments(maker: Any, name: str, init: Mapping[str, Any]) -> None:
    signature = inspect.signature(maker)
    try:
        signature.bind(**init)
    except TypeError as error:
        raise OnnxpressError(
            f"{name}({', '.join(signature.parameters)}) cannot be called: {error}. "
            """Give its arguments with --init, as in --init '{"num_labels": 4}'."""
        ) from None


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        if isinstance(error.code, int) and error.code > 128:  # a signal, not the script
            raise
        raise OnnxpressError(
            f"{doing} ended the program{at_line(failing_line(error))}. "
            """Put the script's own work under `if __name__ == "__main__":`."""
        ) from error
    except Exception as error:  # it may raise anything
        where = at_line(failing_line(error), quoted=True)
        raise OnnxpressError(f"{doing} failed{where}: {type(error).__name__}: {first_line(error)}") from error
