"""The error that onnxpress raises on purpose, and helpers for other libraries' errors and warnings."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator
from numbers import Real


class OnnxpressError(Exception):
    """Bad input or usage. The message names the cause and the way out; the command exits with status 2."""


def unknown_choice(what: str, given: object, known: Iterable[str]) -> OnnxpressError:
    return OnnxpressError(f"Unknown {what} {given!r}. Choose one of: {', '.join(known)}.")


def check_range(value: float | None, flag: str, least: float, most: float) -> None:
    if value is not None and not (isinstance(value, Real) and least <= value <= most):
        raise OnnxpressError(f"{flag} must be between {least:,} and {most:,}, not {value!r}.")


def check_threads(threads: int | None) -> None:
    check_range(threads, "--threads", 1, 1024)


def first_line(error: BaseException) -> str:
    """Return an error's first line, cut short enough to quote in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def needing_the_full_install(what: str) -> contextlib.AbstractContextManager[None]:
    """Explain the failure of an import that onnxpress-runtime lacks."""
    way_out = "onnxpress-runtime only loads, runs, serves and verifies bundles. For everything else, run "
    return _needing(what, f"{way_out}`pip uninstall onnxpress-runtime`, and then `pip install .`")


def needing_an_extra(what: str, extra: str) -> contextlib.AbstractContextManager[None]:
    """Explain the failure of an import that onnxpress-runtime has only with that extra."""
    return _needing(what, f'Run `pip install "./runtime[{extra}]"`')


@contextlib.contextmanager
def _needing(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        name = str(error.name).partition(".")[0]
        raise OnnxpressError(
            f"{what} needs {name}, which is not installed. {way_out} in a clone of onnxpress."
        ) from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence all logging and warnings. Whatever matters to a user is reported as an error or a failed check."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
