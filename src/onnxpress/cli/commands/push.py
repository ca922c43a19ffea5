"""The `push` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import forward


def push(
    context: Context,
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
    forward(onnxpress.push, context)
