"""Progress on standard error, and results on standard output."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from typer import Context

from onnxpress.json_files import strict_json
from onnxpress.progress import Progress
from onnxpress.text import printable

_LOG_SECONDS = 10  # between a log's lines about one stage


@contextlib.contextmanager
def showing_progress(first: str, animated: bool = True) -> Iterator[Progress]:
    """Yield a progress callback that draws a live bar in a terminal, and elsewhere prints a line for each stage."""
    if not sys.stderr.isatty():
        said, when = first, time.monotonic()

        def log(stage: str, done: float | None) -> None:
            nonlocal said, when
            name, now = stage.partition(" (")[0], time.monotonic()  # what is in brackets changes all the time
            if name != said or (now - when >= _LOG_SECONDS and (done or name != stage)):
                share = f" {done:.0%}" if done and name == said else ""
                said, when = name, now
                print(f"{printable(stage)}...{share}", file=sys.stderr, flush=True)

        yield log
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), bars.BarColumn())
    console = Console(file=sys.stderr)
    with bars.Progress(
        *columns, bars.TimeElapsedColumn(), console=console, transient=True, auto_refresh=animated
    ) as display:
        task = display.add_task(first, total=None)

        def update(stage: str, done: float | None) -> None:
            display.tasks[0].total = None if done is None else 1.001  # at 1 the bar would count as finished
            display.update(task, description=printable(stage), completed=done or 0, refresh=not animated)

        yield update


def keywords_of(context: Context) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if name != "as_json" and value not in (None, ())}


def forward(function: Callable[..., Any], context: Context, animated: bool = True) -> Any:
    """Call the function that a command stands for, and show its result. Each flag is the keyword of the same name."""
    with showing_progress("Starting", animated) as progress:
        result = function(**keywords_of(context), progress=progress)
    show(result, context.params["as_json"])
    return result


def show(result: Any, as_json: bool, inputs: Sequence[str] = ()) -> None:
    if as_json:
        plain = list(map(dataclasses.asdict, result)) if isinstance(result, list) else dataclasses.asdict(result)
        print(strict_json(plain))
        return

    from onnxpress.cli.rendering import render

    print("\n".join(render(result, inputs)).rstrip())
