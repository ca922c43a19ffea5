"""The user's options for a PyTorch module of their own. Nothing here imports torch."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.arguments import flag_of
from onnxpress.errors import OnnxpressError

_CODE = re.compile(r"(.+\.py)(?::([^/\\]*))?")
_SAVED = (".pt", ".pth", ".ckpt")


@dataclass(frozen=True, eq=False)
class ModuleOptions:
    """The options for exporting a module. Each field but `instance` is the build option of that name."""

    instance: Any = None  # the caller's own module, if it is not named by a file
    init: Mapping[str, Any] | None = None
    weights: str | None = None
    tokenizer: Any = None  # a Hub id, a folder, or an object with `save_pretrained`
    preprocessor: Any = None  # the same, for images
    example_inputs: Any = None  # an .npz file, a mapping by name, or arguments in order
    dynamic_axes: Mapping[str, Mapping[int, str | None]] | None = None
    output_names: Sequence[str] | None = None

    def given(self) -> dict[str, Any]:
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {name: value for name, value in options.items() if value is not None}

    def words(self) -> list[str]:
        """Return the options as command-line arguments, with paths hidden and Python objects left out."""
        words = []
        for name, value in self.given().items():
            if name == "init":
                value = json.dumps({key: _number_or_type(item) for key, item in value.items()})
            elif name == "dynamic_axes":
                value = json.dumps(value, default=_number_or_type)
            elif name == "output_names":
                value = ",".join(value)
            elif isinstance(value, str):
                value = name.upper()
            words += [flag_of(name), value] if isinstance(value, str) else []
        return words

    def misplaced(self) -> OnnxpressError:
        return OnnxpressError(
            f"Only a PyTorch module takes {', '.join(map(flag_of, self.given()))}. Name one as file.py:Class, "
            "or leave that out."
        )


def names_module(model: str) -> bool:
    """Whether `model` is file.py:Name, or a file that torch saved."""
    path = Path(model).expanduser()
    if code := _CODE.fullmatch(model):
        return code[2] is not None or path.is_file()  # a Hub id may end in .py too
    return path.suffix.lower() in _SAVED and path.is_file()


def split_code(model: str) -> tuple[Path, str | None]:
    """Split file.py:Name into its path and its name. The name is None for a file that is not Python."""
    code = _CODE.fullmatch(model)
    return (Path(code[1]).expanduser(), code[2] or "") if code else (Path(model).expanduser(), None)


def _number_or_type(value: object) -> object:
    return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"
