"""Options that several commands share, so that each is spelled and explained once."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import chardet
from typer import Argument, Option

from onnxpress.arguments import flag_of
from onnxpress.call import DEFAULTS, OPTIONS, TYPES
from onnxpress.errors import OnnxpressError
from onnxpress.precisions import PRECISIONS
from onnxpress.targets import TARGETS

PRECISION_NAMES = ", ".join(precision.name for precision in PRECISIONS)
USUAL_PRECISION = "int8; fp16 for gpu; int8-weights with --no-verify"

InputFile = Annotated[Path, Argument(metavar="IN", help="An ONNX file.")]
OutputFile = Annotated[Path, Argument(metavar="OUT", help="The ONNX file to write.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Task = Annotated[str | None, Option(help="A Hub pipeline name, such as text-classification. Detected if left out.")]
TARGET = Option(help=f"Where it will run: {', '.join(target.name for target in TARGETS)}.", show_default="cpu")
Data = Annotated[
    Path | None,
    Option(
        help="Your own samples: JSON Lines, JSON, CSV, TSV, Parquet, text, .npz, or a folder of images or recordings."
    ),
]
Columns = Annotated[
    list[str] | None, Option("--column", metavar="ROLE=NAME", help="Which column holds what, as in text=review.")
]
Samples = Annotated[
    int | None,
    Option(help="The most samples to use.", show_default="256 texts, 64 images or 32 recordings; more with --prune"),
]
MinAgreement = Annotated[float | None, Option(help="The least agreement with the original, in the task's own measure.")]
MinOverlap = Annotated[
    float | None,
    Option(help="For an embedder with queries and documents: the least share of each top 10.", show_default="0.9"),
]
Outputs = Annotated[
    str | None, Option(metavar="A,B", help="Keep only these outputs, and drop what only the others need.")
]
KeepPadding = Annotated[
    bool, Option("--keep-padding", help="Compute padded positions too, for callers that read them.")
]
DropPadding = Annotated[
    bool,
    Option("--drop-padding", help="For a model without a task: skip padded positions, and give zeros there."),
]
Exclude = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Leave matching weights, nodes or operators in float.")
]
BlockSize = Annotated[int | None, Option(help="Values for each scale: 16, 32, 64, 128 or 256.", show_default="32")]
ExternalData = Annotated[
    bool | None,
    Option("--external-data/--one-file", help="Where the weights go.", show_default="one file while it fits"),
]
BundlePrecision = Annotated[
    str | None, Option(help="Which of a bundle's files to use.", show_default="the first quantized one that passed")
]
Providers = Annotated[
    list[str] | None, Option("--provider", help="An ONNX Runtime provider, such as cuda or webgpu.", show_default="cpu")
]
Engine = Annotated[
    str | None, Option(metavar="fused|onnxruntime", help="What runs a bundle's file.", show_default="fused if it can")
]
Threads = Annotated[int | None, Option(help="How many threads to use.", show_default="one for each core")]
Command = Callable[..., None]
Flags = Mapping[str, tuple[Any, object]]  # by keyword: the annotation that Typer reads, and the default


def _flag(kind: object, help: str, metavar: str | None = None, shown_default: str = "", *names: str) -> Any:
    return Annotated[kind, Option(*names, help=help, metavar=metavar, show_default=shown_default or True)]


# For every command that can load a checkpoint or a PyTorch module.
MODEL_FLAGS: Flags = {
    "init": (_flag(str, "For file.py:Class: its arguments, by name.", "JSON"), None),
    "weights": (_flag(Path, "For a module: a safetensors file or a state dict."), None),
    "tokenizer": (_flag(str, "A tokenizer's Hub id or folder, for a module or a checkpoint without one.", "ID"), None),
    "preprocessor": (_flag(str, "For a module: its image processor's Hub id or folder.", "ID"), None),
    "example_inputs": (_flag(Path, "For a module: an .npz file with an array for each input."), None),
    "dynamic_axes": (_flag(str, 'For a module: the free axes, as in {"x": [0, 1]}.', "JSON", "inferred"), None),
    "output_names": (_flag(str, "For a module: a name for each tensor that it returns.", "A,B"), None),
    "trust_remote_code": (_flag(bool, "Run code that comes with the model.", None, "", "--trust-remote-code"), False),
    "allow_pickle": (_flag(bool, "Load pickle files, which can run code.", None, "", "--allow-pickle"), False),
}


def call_flags(names: Iterable[str] = OPTIONS) -> Flags:
    flags = {}
    for name, option in ((name, OPTIONS[name]) for name in names if OPTIONS[name].is_flag):
        is_three_way = TYPES[name] == bool | None
        spellings = (flag_of(name) + (f"/{flag_of(f'no_{name}')}" if is_three_way else ""), *option.aliases)
        annotation = _flag(
            option.flag_type or TYPES[name], option.help, option.metavar, option.shown_default, *spellings
        )
        flags[name] = annotation, DEFAULTS[name]
    return flags


def with_flags(flags: Flags) -> Callable[[Command], Command]:
    """Give a command these flags in place of its `**` parameter. Typer finds them in the signature."""

    def adding(command: Command) -> Command:
        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        added = (Parameter(name, Parameter.KEYWORD_ONLY, default=d, annotation=a) for name, (a, d) in flags.items())
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        return command

    return adding


def parse_lines(content: bytes) -> list[str]:
    """Decode standard input into lines. Blank lines are kept, so that the answers line up with the inputs."""
    unicode = ("utf-8", "utf-8-sig", "utf-16")  # another encoding would be a guess that the user never sees
    encoding = chardet.detect(content, include_encodings=unicode, no_match_encoding="utf-8")["encoding"] or "utf-8"
    try:
        return [line.removesuffix("\n") for line in io.TextIOWrapper(io.BytesIO(content), encoding)]
    except UnicodeError:
        raise OnnxpressError("Standard input is not UTF-8 text. Convert it, as with `iconv -t UTF-8`.") from None
