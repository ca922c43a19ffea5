"""The `run` command."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import keywords_of, show, showing_progress
from onnxpress.cli.generated_text import TextPrinter, print_cuts, print_segments
from onnxpress.errors import OnnxpressError


@shared.with_flags(shared.call_flags())
def run(
    context: Context,
    bundle: Annotated[Path, Argument(help="A folder that build wrote.")],
    inputs: Annotated[
        list[str] | None,
        Argument(help="Texts, images, recordings or .npz files; - reads one a line from standard input."),
    ] = None,
    data: Annotated[Path | None, Option(help="Run every row of a file or folder, in any format of build's.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="For --data: a .jsonl, .csv, .parquet or .npy file to write.")
    ] = None,
    column: shared.Columns = None,
    draw: Annotated[
        Path | None, Option(help="Draw what was found on a copy of the image: its file, or a folder for several.")
    ] = None,
    precision: shared.BundlePrecision = None,
    provider: shared.Providers = None,
    engine: shared.Engine = None,
    threads: shared.Threads = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Print each chunk of a transcript with its times.")
    ] = False,
    as_json: shared.Json = False,
    **call: Any,
) -> None:
    """Run a bundle on texts, images or recordings, or on every row of a data file."""
    keywords = {k: v for k, v in keywords_of(context).items() if k not in ("inputs", "timestamps", "draw")}
    if draw is not None and not inputs:
        raise OnnxpressError("--draw needs the images as arguments, and not as --data.")
    if not inputs:
        with showing_progress("Starting") as progress:
            result: Any = onnxpress.run(**keywords, progress=progress)
        show(result, as_json)
        raise Exit(1 if result.failed else 0)
    _refuse_files_as_texts(bundle, [] if inputs == ["-"] else inputs, call["query"])
    if inputs == ["-"]:
        inputs = shared.parse_lines(sys.stdin.buffer.read())
    printer = TextPrinter(inputs)
    predictions: Any = onnxpress.run(inputs=inputs, **keywords, on_text=None if as_json or timestamps else printer)
    if draw is not None:
        from onnxpress.cli.drawing import draw_answers  # imported late, so that --help loads no Pillow

        draw_answers(inputs, predictions, draw)
    if as_json or not (timestamps or printer.has_printed):
        show(predictions, as_json, inputs)
        return
    if timestamps:
        print_segments(predictions, inputs)
    else:
        print()
    print_cuts(predictions, inputs)


def _refuse_files_as_texts(bundle: Path, inputs: list[str], query: str | None) -> None:
    """Refuse a file's name as a text input: the user means its contents, and a wrong answer would look right."""
    named = next(filter(_names_a_file, [*inputs, query or ""]), None)
    if named is None or not _takes_texts(bundle):
        return
    file, command = shlex.quote(named), f"onnxpress run {shlex.quote(str(bundle))} -"
    if named not in inputs:
        raise OnnxpressError(
            f'--query takes a text, and {file} names a file. For what is in it, pass --query "$(cat {file})". '
            "For the name itself, run the command from another folder, or call onnxpress.run in Python."
        )
    raise OnnxpressError(
        f"This model takes texts, and {file} names a file or a folder. For each line of a file, use --data, or "
        f"`{command} < {'FILE' if Path(named).is_dir() else file}`. For the name itself, use `echo {file} | {command}`."
    )


def _takes_texts(bundle: Path) -> bool:
    from onnxpress.runtime.bundle import open_bundle  # imported late, so that --help loads no NumPy
    from onnxpress.runtime.tasks import find_task

    return find_task(open_bundle(bundle.expanduser()).manifest.task).kind.is_text


def _names_a_file(argument: str) -> bool:
    """Whether `argument` is an existing path. A folder needs a slash, since many are named by a common word."""
    path = os.path.expanduser(argument)  # noqa: PTH111 (here and below, pathlib raises for some texts)
    is_word = os.path.isdir(path) and not {"/", os.sep} & set(argument)  # noqa: PTH112
    return os.path.exists(path) and not is_word  # noqa: PTH110
