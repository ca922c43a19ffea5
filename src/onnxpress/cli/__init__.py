"""The command line, which parses arguments and prints results. Heavy imports wait until a command runs."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import signal
import sys
from typing import NoReturn

from onnxpress.cli.interruption import noting_signals
from onnxpress.disk.files import way_out
from onnxpress.errors import OnnxpressError
from onnxpress.text import printable

_CLOSED_PIPE = 141  # as a shell reports a program that SIGPIPE ended


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # the Hub's bars would overwrite ours
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # our own error about a malformed graph is clearer
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    with noting_signals() as received:
        try:
            _run_command()
        except BaseException as error:
            if received and not (isinstance(error, SystemExit) and not error.code):  # Ctrl-C is how `serve` ends
                logging.getLogger("asyncio").disabled = True  # asyncio would log each cancelled browser call
                said = "Interrupted" if received[0] == signal.SIGINT else f"Stopped by {received[0].name}"
                _end(128 + received[0], f"{said}.")
            if _is_closed_pipe(error):
                _end(_CLOSED_PIPE)
            if message := _explanation(error):
                _end(2, f"Error: {printable(message)}")
            raise


def _run_command() -> None:
    from onnxpress.cli.commands import app  # imported late, so that Ctrl-C during the import is handled

    try:
        app(prog_name="onnxpress")
    except SystemExit:
        print(end="", flush=True)  # left to Python's own exit, a failure to write the result would be a traceback
        raise


def _is_closed_pipe(error: BaseException) -> bool:
    cause = error.__context__ if isinstance(error, SystemExit) else error  # Typer turns it into status 1
    is_windows_spelling = sys.platform == "win32" and isinstance(cause, OSError) and cause.errno == errno.EINVAL
    return isinstance(cause, BrokenPipeError) or (is_windows_spelling and not getattr(cause, "filename", None))


def _explanation(error: BaseException) -> str | None:
    if isinstance(error, OnnxpressError):
        return str(error)
    if isinstance(error, OSError):
        return f"Cannot use {error.filename or 'a file'}: {error.strerror or error}. {way_out(error)}."
    if isinstance(error, MemoryError):
        return "There is not enough memory. For an ONNX file of any size, `onnxpress quantize` needs very little."
    return None


def _end(status: int, message: str = "") -> NoReturn:
    if message:
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            print(end="", file=stream, flush=True)
        except OSError:  # Python would try again as it exits, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
