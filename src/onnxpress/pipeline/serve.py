"""`serve` and `asgi_app`: serve a bundle over HTTP."""

from __future__ import annotations

import os
from typing import Any

from onnxpress.arguments import Names, PathLike, as_bytes, as_path
from onnxpress.call import EMBEDDING_OPTIONS, Call, listing
from onnxpress.errors import OnnxpressError, check_range, needing_an_extra
from onnxpress.progress import Progress, silent
from onnxpress.runtime.bundle import Bundle, open_bundle
from onnxpress.runtime.manifest import PAGE
from onnxpress.runtime.media.decoding import import_decoder
from onnxpress.runtime.model import open_model
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.verification import fixed_files
from onnxpress.targets import WEB
from onnxpress.version import __version__
from onnxpress.web.runtime import cached_runtime, has_own_runtime, local_runtime

with needing_an_extra("Serving", "serve"):
    from fastapi import FastAPI
    from starlette.applications import Starlette

    from onnxpress.service.app import make_app
    from onnxpress.service.limits import Limits
    from onnxpress.service.turns import Pauses
    from onnxpress.web.server import LOOPBACK, Server
    from onnxpress.web.site import Site, file_inside, is_loopback, only_for_this_machine, site_route

KEY_VARIABLE = "ONNXPRESS_API_KEY"


@listing(EMBEDDING_OPTIONS)
def asgi_app(
    bundle: PathLike,
    *,
    api_key: str | None = None,
    precision: str | None = None,
    provider: Names = (),
    threads: int | None = None,
    engine: str | None = None,
    max_body: int | str = "25MB",
    max_inputs: int = 2048,
    max_queue: int = 256,
    batch_tokens: int = 2048,
    progress: Progress = silent,
    **options: Any,
) -> FastAPI:
    """Return the app that `serve` runs, with its model loaded, to mount in another app or give to an ASGI server.

    Without `api_key`, the key is ONNXPRESS_API_KEY if that is set.
    """
    takes_arrays = find_task(open_bundle(as_path(bundle)).manifest.task).kind is Kind.FEED
    limits = Limits.of(as_bytes(max_body, "--max-body"), max_inputs, max_queue, batch_tokens, takes_arrays)
    key, pauses, defaults = _key(api_key), Pauses(), Call(**options)
    progress("Loading the model", None)
    model = open_model(bundle, precision, provider, threads, engine, pauses.around)
    if model.processor.task.kind is Kind.AUDIO:
        import_decoder()  # or the server would start, and then refuse every request
    model.processor.refuse_idle_options(defaults)
    if defaults.given() and (kind := model.processor.task.kind).is_text:  # a bad default would fail every request
        model.processor(model.run, [("a", "a") if kind is Kind.PAIR else "a"], defaults)
    return make_app(model, defaults, pauses, _demo_site(model.bundle, progress), limits, key, __version__)


@listing(EMBEDDING_OPTIONS)
def serve(
    bundle: PathLike,
    *,
    host: str = LOOPBACK,
    port: int = 8000,
    api_key: str | None = None,
    no_api_key: bool = False,
    precision: str | None = None,
    provider: Names = (),
    threads: int | None = None,
    engine: str | None = None,
    max_body: int | str = "25MB",
    max_inputs: int = 2048,
    max_queue: int = 256,
    batch_tokens: int = 2048,
    progress: Progress = silent,
    **options: Any,
) -> Server:
    """Start serving the bundle, and return at once. Port 0 is any free one.

    The result has `url`, `wait()` and `close()`, and closes at the end of a `with` block. A non-loopback `host` needs
    an API key or `no_api_key`. A web bundle also gets its demo page, which loads nothing from other servers.
    """
    check_range(port, "--port", 0, 65535)
    key = _key(api_key)
    if key and no_api_key:
        raise OnnxpressError(f"--no-api-key contradicts --api-key and {KEY_VARIABLE}. Keep one of them.")
    if not (is_loopback(host) or key or no_api_key):
        raise OnnxpressError(
            f"On {host!r}, other machines can reach the model. Set {KEY_VARIABLE} or pass --api-key; or, if something "
            "else guards it, pass --no-api-key."
        )
    opened = open_bundle(as_path(bundle))
    has_failed = all(entry.passed is False for entry in opened.manifest.models.values()) and precision is None
    # The demo page can show what is wrong with files that failed their checks, so only the API refuses them.
    if has_failed and not key and (site := _demo_site(opened, progress)):
        app = Starlette(routes=[site_route(site)])
    else:
        app = asgi_app(
            bundle,
            api_key=key,
            precision=precision,
            provider=provider,
            threads=threads,
            engine=engine,
            max_body=max_body,
            max_inputs=max_inputs,
            max_queue=max_queue,
            batch_tokens=batch_tokens,
            progress=progress,
            **options,
        )
    return Server(app if key or no_api_key else only_for_this_machine(app), host, port)


def _key(given: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) or None if given is None else given
    if key is not None and not (key.strip() and key.isascii() and key.isprintable()):
        raise OnnxpressError("The API key is empty or cannot be sent in a header. Use letters, digits and punctuation.")
    return key and key.strip()


def _demo_site(bundle: Bundle, progress: Progress) -> Site | None:
    folder = bundle.folder.absolute()
    if bundle.manifest.target != WEB.name:
        return None
    if file_inside(folder, PAGE) is None:
        raise OnnxpressError(
            f"{PAGE} is missing from {bundle.folder}, or is a link out of it. Copy the bundle with its links resolved, "
            "or build it again."
        )
    bundle.refuse_damaged(fixed_files(bundle))
    runtime = {} if has_own_runtime(folder) else local_runtime(cached_runtime(progress))
    return lambda name: runtime.get(name) or file_inside(folder, name)
