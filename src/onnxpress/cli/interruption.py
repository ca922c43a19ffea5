"""Turn the signals that ask us to stop into exceptions, so that clean-up runs."""

from __future__ import annotations

import atexit
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Windows has no SIGHUP, and only Windows has SIGBREAK.
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


@contextlib.contextmanager
def noting_signals() -> Iterator[list[signal.Signals]]:
    """Raise on a stop signal, and yield the list of signals received, since libraries may wrap the exception."""
    received: list[signal.Signals] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def on_dropped(dropped: Any) -> None:
        """Raise the signal again if its exception was lost: Python ignores exceptions inside a finalizer."""
        if received and isinstance(dropped.exc_value, KeyboardInterrupt | SystemExit):
            again = threading.Timer(0.01, signal.raise_signal, [received[-1]])
            again.daemon = True
            again.start()
        else:
            usual_hook(dropped)

    # A signal that is ignored, as under nohup, stays ignored.
    usual = {number: signal.signal(number, stop) for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN}
    usual_hook, sys.unraisablehook = sys.unraisablehook, on_dropped
    try:
        yield received
    finally:
        sys.unraisablehook = usual_hook
        for number, handler in usual.items():
            signal.signal(number, handler)
        if signal.SIGINT in usual:  # PyTorch takes seconds to shut down, and would answer Ctrl-C with a traceback
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)
