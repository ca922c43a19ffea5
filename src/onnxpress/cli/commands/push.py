"""The `push` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show, showing_progress


def push(
    bundle: Annotated[Path, Argument(help="A folder that build wrote.")],
    repo: Annotated[str, Argument(help="The model repository, as owner/name. It is created if need be.")],
    private: Annotated[bool, Option("--private", help="Create it private, and refuse one that is public.")] = False,
    with_report: Annotated[
        bool, Option("--with-report", help="Send even an old or edited report.html, which may quote your data.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the bundle and list its files; send nothing.")] = False,
    force: Annotated[
        bool, Option("--force", help="Push despite failed checks, and replace files that onnxpress did not write.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Upload a bundle to the Hugging Face Hub."""
    with showing_progress("Starting") as progress:
        result = onnxpress.push(
            bundle, repo, private=private, with_report=with_report, dry_run=dry_run, force=force, progress=progress
        )
    show(result, as_json)
