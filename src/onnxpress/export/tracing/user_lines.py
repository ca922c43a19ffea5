"""Find the line of the user's own code that an error or a traced operation came from."""

from __future__ import annotations

import re
import site
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary

import torch

_OURS, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def is_torchs(file: str) -> bool:
    return Path(file).is_relative_to(_TORCH)


def failing_line(error: BaseException) -> FrameSummary | None:
    stacks = [cause.__traceback__ for cause in causes(error)]
    running = _innermost(frame for stack in stacks for frame in traceback.extract_tb(stack))
    if running is not None:
        return running
    # The error came after forward had returned, while torch processed a traced node. The node records its line.
    held = (item for stack in stacks for frame, _ in traceback.walk_tb(stack) for item in frame.f_locals.values())
    nodes = [item for item in held if isinstance(item, torch.fx.Node)]
    frames = re.findall(r'File "(.+)", line (\d+), in (.+)', nodes[-1].stack_trace or "" if nodes else "")
    return _innermost(FrameSummary(file, int(line), name) for file, line, name in frames)


def at_line(frame: FrameSummary | None, quoted: bool = False) -> str:
    """Format " at file:line" with no folder, and with code only if `quoted`, since notes are published in a bundle."""
    if frame is None:
        return ""
    return f" at {Path(frame.filename).name}:{frame.lineno}" + (f" (`{frame.line}`)" if quoted and frame.line else "")


def _innermost(frames: Iterable[FrameSummary]) -> FrameSummary | None:
    """Return the innermost frame of the user's code, or else of a forward in a library other than torch."""
    written = [
        frame
        for frame in frames
        if not frame.filename.startswith(("<frozen", "<eval_with_key", "<string"))
        and not Path(frame.filename).is_relative_to(_OURS)
        and not is_torchs(frame.filename)
    ]
    own = [frame for frame in written if not any(map(Path(frame.filename).is_relative_to, _INSTALLED))]
    return next(reversed(own or [frame for frame in written if frame.name == "forward"]), None)


def causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the errors that it was raised from, ending with the root cause."""
    return [error] if error.__cause__ is None else [error, *causes(error.__cause__)]
