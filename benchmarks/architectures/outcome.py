"""What became of one architecture, and the folder in which that is kept between runs."""

from __future__ import annotations

import dataclasses
import enum
import json
from dataclasses import dataclass
from pathlib import Path


class Status(enum.StrEnum):
    BUILDS = "builds"
    REFUSED = "refused"  # `build` raised its own error, which says why
    FALLS_SHORT = "falls short"  # the bundle was written, and its own report shows that it is not right
    LEFT_OUT = "left out"
    # The rest are faults, of the product or of the sweep.
    WRONG = "wrong"  # it passed its own checks, but not the sweep's
    CRASHED = "crashed"


@dataclass(frozen=True)
class Share:
    """Of the places where a rewrite might apply."""

    count: int = 0
    candidates: int = 0
    reason: str = ""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    task: str = ""
    reason: str = ""
    attention: Share = Share()
    padding: Share = Share()
    fused: Share = Share()  # of the attention layers, those that the fused engine runs
    backed_off: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what the build told its user
    fp32_db: float | None = None
    int8_db: float | None = None
    seconds: float = 0.0  # of processor time

    @property
    def is_fault(self) -> bool:
        return self.status in (Status.WRONG, Status.CRASHED) or bool(self.backed_off)


def store(outcome: Outcome, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{outcome.name}.json").write_text(json.dumps(dataclasses.asdict(outcome), indent=1), encoding="utf-8")


def stored(name: str, folder: Path) -> Outcome | None:
    if not (folder / f"{name}.json").is_file():
        return None
    fields = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
    fields |= {key: Share(**fields[key]) for key in ("attention", "padding", "fused")}
    fields |= {key: tuple(fields[key]) for key in ("backed_off", "notes")}
    return Outcome(**fields | {"status": Status(fields["status"])})
