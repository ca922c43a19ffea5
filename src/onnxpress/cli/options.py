"""Options that several commands share, so that each is spelled and explained once."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated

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
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]
AllowPickle = Annotated[
    bool, Option("--allow-pickle", help="Load pickle files, which can run code: weights, or a whole module.")
]
Init = Annotated[str | None, Option(metavar="JSON", help="For file.py:Class: its arguments, by name.")]
Weights = Annotated[Path | None, Option(help="For a module: a safetensors file or a state dict.")]
Tokenizer = Annotated[
    str | None, Option(metavar="ID", help="A tokenizer's Hub id or folder, for a module or a checkpoint without one.")
]
Preprocessor = Annotated[str | None, Option(metavar="ID", help="For a module: its image processor's Hub id or folder.")]
ExampleInputs = Annotated[Path | None, Option(help="For a module: an .npz file with an array for each input.")]
DynamicAxes = Annotated[
    str | None,
    Option(metavar="JSON", help='For a module: the free axes, as in {"x": [0, 1]}.', show_default="inferred"),
]
OutputNames = Annotated[str | None, Option(metavar="A,B", help="For a module: a name for each tensor that it returns.")]


def with_call_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each option of a call, in place of its `**` parameter. Typer reads the signature."""
    *parameters, _ = inspect.signature(command, eval_str=True).parameters.values()
    for name, option in OPTIONS.items():
        flags, default = filter(None, (flag_of(name), option.flag_alias)), option.shown_default or True
        flag = Option(*flags, help=option.help, metavar=option.metavar, show_default=default)
        annotation = Annotated[option.flag_type or TYPES[name], flag]  # type: ignore[valid-type]
        if option.is_flag:
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=annotation))
    vars(command)["__signature__"] = inspect.Signature(parameters)
    return command


def parse_lines(content: bytes) -> list[str]:
    """One input for each line, blank ones too, so that answers line up with them."""
    unicode = ("utf-8", "utf-8-sig", "utf-16")  # no note could tell of a guess at another encoding
    encoding = chardet.detect(content, include_encodings=unicode, no_match_encoding="utf-8")["encoding"] or "utf-8"
    try:
        return [line.removesuffix("\n") for line in io.TextIOWrapper(io.BytesIO(content), encoding)]
    except UnicodeError:
        raise OnnxpressError("Standard input is not UTF-8 text. Convert it, as with `iconv -t UTF-8`.") from None
