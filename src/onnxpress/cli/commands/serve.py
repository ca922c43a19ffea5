"""The `serve` command."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import onnxpress
from onnxpress.call import EMBEDDING_OPTIONS
from onnxpress.cli import options as shared
from onnxpress.cli.display import keywords_of, showing_progress
from onnxpress.text import printable


@shared.with_flags(shared.call_flags(EMBEDDING_OPTIONS))
def serve(
    context: Context,
    bundle: Annotated[Path, Argument(help="A folder that build wrote.")],
    host: Annotated[str, Option(help="The address to listen on. Beyond this machine, a key is needed.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Clients send it as a bearer token.", show_default="ONNXPRESS_API_KEY, or none")
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Let anyone who can reach --host use the model.")] = False,
    precision: shared.BundlePrecision = None,
    provider: shared.Providers = None,
    engine: shared.Engine = None,
    threads: shared.Threads = None,
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest request; beyond it, 413.")] = "25MB",
    max_inputs: Annotated[int, Option(help="The most inputs in one request; beyond it, 413.")] = 2048,
    max_queue: Annotated[int, Option(help="The most requests in hand; beyond it, 429.")] = 256,
    batch_tokens: Annotated[int, Option(help="Waiting requests are pooled up to this; 0 turns that off.")] = 2048,
    as_json: shared.Json = False,
    **flags: object,
) -> None:
    """Serve a bundle over HTTP, with its demo page if it was built for the web."""
    with showing_progress("Starting") as progress:
        server = onnxpress.serve(**keywords_of(context), progress=progress)
    # Ctrl-C and SIGTERM are the normal way to stop. Closing the server finishes the pending requests.
    with server, contextlib.suppress(KeyboardInterrupt, SystemExit):
        line = f"Serving {printable(str(bundle))} at {server.url} until Ctrl-C. Its routes are at {server.url}docs."
        print(json.dumps({"url": server.url}) if as_json else line, flush=True)
        server.wait()
