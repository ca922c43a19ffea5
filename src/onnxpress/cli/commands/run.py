"""The `run` command."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show
from onnxpress.cli.generated_text import TextPrinter, print_segments
from onnxpress.errors import OnnxpressError


def run(
    bundle: Annotated[Path, Argument(help="A folder that build wrote.")],
    inputs: Annotated[
        list[str], Argument(help="Texts, images, recordings or .npz files; - reads one a line from standard input.")
    ],
    query: Annotated[
        str | None, Option("--query", "--question", help="The first text of each pair; the inputs are the second.")
    ] = None,
    labels: Annotated[str | None, Option(metavar="A,B", help="Candidates for a zero-shot classifier.")] = None,
    precision: shared.BundlePrecision = None,
    provider: shared.Providers = None,
    threads: shared.Threads = None,
    batch_size: Annotated[int, Option(help="The most inputs in one call.")] = 32,
    chat: Annotated[bool, Option("--chat", help="Put each text into the model's chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(help="The most tokens to generate.", show_default="256")] = None,
    prompt_name: Annotated[str | None, Option(help="One of the model's named prompts, such as query.")] = None,
    language: Annotated[str | None, Option(help="The language spoken, such as de.", show_default="detected")] = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Print each chunk of a transcript with its times.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Run a bundle on texts, images or recordings."""
    _refuse_files_as_texts(bundle, [] if inputs == ["-"] else inputs, query)
    if inputs == ["-"]:
        inputs = shared.parse_lines(sys.stdin.buffer.read())
    printer = TextPrinter(inputs)
    predictions = onnxpress.run(
        bundle,
        inputs,
        query=query,
        labels=labels,
        precision=precision,
        provider=provider or (),
        threads=threads,
        batch_size=batch_size,
        chat=chat,
        max_new_tokens=max_new_tokens,
        on_text=None if as_json or timestamps else printer,
        prompt_name=prompt_name,
        language=language,
    )
    if timestamps and not as_json:
        print_segments(predictions, inputs)
    elif printer.has_printed:
        printer.finish(predictions)
    else:
        show(predictions, as_json, inputs)


def _refuse_files_as_texts(bundle: Path, inputs: list[str], query: str | None) -> None:
    """Whoever types a file's name almost always means what is in it, and an answer about the name would look right."""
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
        f"This model takes texts, and {file} names a file or a folder. For each line of a file, use `{command} < "
        f"{'FILE' if Path(named).is_dir() else file}`. For the name itself, use `echo {file} | {command}`."
    )


def _takes_texts(bundle: Path) -> bool:
    from onnxpress.runtime.bundle import open_bundle  # only now, so that --help loads no NumPy
    from onnxpress.runtime.sample import Kind
    from onnxpress.runtime.tasks import find_task

    return find_task(open_bundle(bundle.expanduser()).manifest.task).kind in (Kind.TEXT, Kind.PAIR)


def _names_a_file(argument: str) -> bool:
    """A folder counts only if it is spelled with a slash, since many are named by a common word."""
    path = os.path.expanduser(argument)  # noqa: PTH111 (here and below, pathlib raises for some texts)
    is_word = os.path.isdir(path) and not {"/", os.sep} & set(argument)  # noqa: PTH112
    return os.path.exists(path) and not is_word  # noqa: PTH110
