"""Each command parses its options, calls the function of the same name, and shows the result."""

from __future__ import annotations

from typing import Annotated

from typer import Exit, Option, Typer

import onnxpress
from onnxpress.cli.commands.bench import bench
from onnxpress.cli.commands.build import build
from onnxpress.cli.commands.inspect import inspect
from onnxpress.cli.commands.optimize import optimize
from onnxpress.cli.commands.push import push
from onnxpress.cli.commands.quantize import quantize
from onnxpress.cli.commands.run import run
from onnxpress.cli.commands.serve import serve
from onnxpress.cli.commands.verify import verify

app = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (build, quantize, optimize, verify, bench, inspect, run, serve, push):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnxpress {onnxpress.__version__}")
        raise Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn a trained model into ONNX files that are small, fast and shown to be right.

    Exit status: 0 done, 1 a check fell short, 2 bad input or usage.
    """
