"""The command line: arguments in, rendered results out. Heavy imports wait until a command runs."""

from __future__ import annotations

import logging
import os
import signal
import sys

from onnxpress.cli.commands import app
from onnxpress.errors import OnnxpressError
from onnxpress.text import printable


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would fight with ours
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # our refusal of a malformed graph says it better
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that clean-up runs
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="onnxpress")
    except OnnxpressError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}. Check its path and permissions.")
    except MemoryError:
        _fail("There is not enough memory. For an ONNX file of any size, `onnxpress quantize` needs very little.")


def _fail(message: str) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
