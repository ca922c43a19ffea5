"""Build a tiny random model of every encoder and vision architecture in the installed Transformers.

Results are kept for each architecture. Without names, those that built before are not run again, and docs/models.md
is written at the end. The exit status is 1 if any is wrong, crashes, or needs a rewrite backed off.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.architectures.outcome import Outcome, Status, store, stored
from benchmarks.architectures.page import page
from benchmarks.architectures.worker import sweep


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="values of model_type (default: all)")
    parser.add_argument("--results", type=Path, default=Path("out/architectures"), help="the folder to keep them in")
    parser.add_argument("--again", action="store_true", help="run those that built before, too")
    parser.add_argument("--page", type=Path, default=Path("docs/models.md"))
    parser.add_argument("--seconds", type=float, default=240, help="of processor time, for one architecture")
    arguments = parser.parse_args()

    from benchmarks.architectures import catalogue

    known = catalogue.names()
    if unknown := sorted(set(arguments.names) - set(known)):
        parser.error(f"{', '.join(unknown)}: not among {', '.join(known)}")
    waiting = arguments.names or [
        name for name in known if arguments.again or not _is_settled(stored(name, arguments.results))
    ]
    for outcome in sweep(waiting, arguments.seconds):
        store(outcome, arguments.results)
        print(_line(outcome), flush=True)
    outcomes = [outcome for name in arguments.names or known if (outcome := stored(name, arguments.results))]
    if not arguments.names:
        arguments.page.write_text(page(outcomes), encoding="utf-8")
        print(f"Wrote {arguments.page}.")
    return int(any(outcome.is_fault for outcome in outcomes))


def _is_settled(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.status is Status.BUILDS and not outcome.is_fault


def _line(outcome: Outcome) -> str:
    words = [f"{outcome.name:28} {outcome.status:12} {outcome.seconds:3.0f} s"]
    if outcome.int8_db is not None:
        words.append(f"attention {outcome.attention.count}/{outcome.attention.candidates}")
        words.append(f"padding {outcome.padding.count}/{outcome.padding.candidates}")
        words.append(f"fp32 {outcome.fp32_db:.0f} dB, int8 {outcome.int8_db:.0f} dB")
    return "  ".join(filter(None, [*words, outcome.reason, *outcome.backed_off]))


if __name__ == "__main__":
    sys.exit(main())
