"""`serve`: a web bundle's demo page, for a browser on this machine."""

from __future__ import annotations

from onnxpress.arguments import PathLike, as_path
from onnxpress.errors import OnnxpressError, check_range
from onnxpress.progress import Progress, silent
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.manifest import PAGE
from onnxpress.runtime.verification import fixed_files
from onnxpress.targets import WEB
from onnxpress.web.folder import has_own_runtime, local_runtime
from onnxpress.web.runtime import cached_runtime
from onnxpress.web.server import Server, file_inside


def serve(bundle: PathLike, *, port: int = 8000, progress: Progress = silent) -> Server:
    """Start serving the folder `bundle` on 127.0.0.1, and return at once. Port 0 is any free one.

    The result has `url`, `wait()` and `close()`, and closes at the end of a `with` block. The page gets its
    JavaScript runtime from this server too, so it asks nothing of any other.
    """
    check_range(port, "--port", 0, 65535)
    folder = as_path(bundle).absolute()
    opened = open_bundle(as_path(bundle))
    manifest = opened.manifest
    if manifest.target != WEB.name:
        raise OnnxpressError(f"{bundle} was built for {manifest.target}, so it has no page. Build with --target web.")
    if file_inside(folder, PAGE) is None:
        raise OnnxpressError(
            f"{PAGE} is missing from {bundle}, or is a link out of it. Copy the bundle with its links resolved, or "
            "build it again."
        )
    opened.refuse_damaged(fixed_files(opened))
    runtime = {} if has_own_runtime(folder) else local_runtime(cached_runtime(progress))
    return Server(lambda name: runtime.get(name) or file_inside(folder, name), port)
