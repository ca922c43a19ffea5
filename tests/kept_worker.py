"""One sandbox process for many tests, since starting it takes longer than building a tiny model does.

Commands that tests run in a process of their own still start and end their sandboxes as a user's do.
"""

import contextlib
import os
from pathlib import Path

from onnxpress.runtime.workers import WorkerDiedError, in_own_process


def _inheritance():
    """What a new process would take from this one."""
    return Path.cwd(), {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


class KeptWorker:
    def __init__(self):
        self._idle = None

    @contextlib.contextmanager
    def lend(self, kind):
        """Like `in_own_process`, with a new `kind()` in the process of an earlier one."""
        if self._idle and self._idle[0] != _inheritance():
            self.close()
        idle, self._idle = self._idle, None
        if idle is None:
            ending = contextlib.ExitStack()
            idle = _inheritance(), ending, ending.enter_context(in_own_process(kind))
        _, ending, worker = idle
        with ending:
            yield worker
            with contextlib.suppress(WorkerDiedError):
                worker.ask("__init__")  # this closes its files, and shows that it is alive
                self.close()
                self._idle = idle[0], ending.pop_all(), worker

    def close(self):
        if self._idle:
            self._idle[1].close()
        self._idle = None
