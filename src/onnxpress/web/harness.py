"""Open tabs of Chromium that load the pinned JavaScript runtime, and call their functions from Python."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.progress import Progress, silent
from onnxpress.runtime.manifest import SCRIPTS
from onnxpress.web.chromium import launched_chromium
from onnxpress.web.runtime import PAGES, cached_runtime
from onnxpress.web.site import serve_site

if TYPE_CHECKING:
    from playwright.sync_api import Browser, Page

_CALL = "async ([script, name, values]) => (await import(script))[name](...values)"
# Before the cause come Playwright's prefix, and often the C++ file and function in which ONNX Runtime found it.
_PREAMBLE = re.compile(r"^Page\.evaluate: (Error: )?|/\S+\.(cc|h):\d+ [^(]*\([^()]*\)( const)? ")


class PageError(OnnxpressError):
    """The JavaScript threw, or its tab crashed."""


@dataclass(frozen=True)
class Adapter:
    """The GPU, or software renderer, that WebGPU runs on."""

    name: str
    software: bool
    has_fp16: bool
    narrow_subgroups: bool  # onnxruntime-web gives wrong results with these, so the pages turn subgroups off


class Tab:
    """A browser tab. Each has its own wasm memory, so one model's crash or leak cannot affect the next."""

    def __init__(self, page: Page, script: str) -> None:
        self.page, self._script = page, script

    def call(self, function: str, *values: object) -> Any:
        from playwright.sync_api import Error

        try:
            return self.page.evaluate(_CALL, [self._script, function, list(values)])
        except Error as error:
            raise PageError(_PREAMBLE.sub("", error.message.partition("\n")[0])[:600]) from error

    def close(self) -> None:
        self.page.close()


class Harness:
    def __init__(self, browser: Browser, url: str, files: dict[str, Path | bytes]) -> None:
        self._browser, self._url, self._files = browser, url, files
        self._numbers = itertools.count()
        self.version = browser.version

    def share(self, files: Mapping[str, Path]) -> str:
        """Let the tabs fetch `files`. Returns the name of a new folder under /models/ that holds them."""
        folder = f"model-{next(self._numbers)}"
        self._files.update({f"models/{folder}/{name}": path for name, path in files.items()})
        return folder

    def open(self, script: str) -> Tab:
        """Open a tab that can call the functions exported by `script`, a file in pages/harness."""
        from playwright.sync_api import Error

        try:
            page = self._browser.new_page()
            page.goto(self._url, timeout=0)
        except Error as error:
            raise PageError(f"Chromium could not open a tab ({first_line(error)}). Is memory short?") from error
        return Tab(page, f"/{script}")

    def adapter(self) -> Adapter | None:
        with contextlib.closing(self.open("adapter.js")) as tab:
            found = tab.call("describe")
        return Adapter(**found) if found else None


@contextlib.contextmanager
def open_harness(progress: Progress = silent) -> Iterator[Harness]:
    progress("Starting Chromium", None)
    with launched_chromium() as browser:
        runtime = cached_runtime(progress)
        scripts = (*(PAGES / "harness").iterdir(), PAGES / SCRIPTS / "subgroups.js")
        files: dict[str, Path | bytes] = {path.name: path for path in (*scripts, *runtime.values())}
        addresses = {role: f"/{path.name}" for role, path in runtime.items()}
        files["runtime.js"] = f"export default {json.dumps(addresses)};".encode()
        with serve_site(files.get) as server:
            yield Harness(browser, server.url, files)
