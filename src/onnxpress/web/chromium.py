"""Find Chromium and start it, headless, with no way to reach anything but this machine."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.web.server import LOOPBACK

if TYPE_CHECKING:
    from playwright.sync_api import Browser

CHROMIUM_VARIABLE = "ONNXPRESS_CHROMIUM"
_COMMANDS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome", "msedge")
# Installers on macOS and Windows leave PATH alone.
_USUAL_PLACES = (
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    r"C:\Program Files (x86)\Microsoft\Edge\Application\msedge.exe",
)
_FLAGS = (
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",
    "--no-proxy-server",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--enable-gpu",  # headless Chromium would otherwise ignore a real GPU
    "--enable-unsafe-webgpu",  # allows the software adapter where there is no other
    "--enable-unsafe-swiftshader",  # the software adapter needs it, and only recent Playwright releases pass it
)


def find_chromium() -> Path:
    if chosen := os.environ.get(CHROMIUM_VARIABLE):
        if found := shutil.which(Path(chosen).expanduser()):
            return Path(found)
        raise OnnxpressError(f"{CHROMIUM_VARIABLE} is {chosen}, which is not a program. Give Chromium's full path.")
    for name in (*_COMMANDS, *_USUAL_PLACES):
        if found := shutil.which(name):
            return Path(found)
    raise OnnxpressError(f"No Chromium or Chrome is on PATH. Install one, or set {CHROMIUM_VARIABLE} to its path.")


@contextlib.contextmanager
def launched_chromium() -> Iterator[Browser]:
    try:
        from playwright.sync_api import Error, sync_playwright
    except ImportError:
        raise OnnxpressError(
            'Driving a browser takes Playwright. Install the extra "browser", or run `pip install playwright`.'
        ) from None
    program = find_chromium()
    with contextlib.ExitStack() as stack:
        try:
            playwright = stack.enter_context(sync_playwright())
        except Error as error:
            raise OnnxpressError(
                f"Playwright did not start ({first_line(error)}). In a notebook or other event loop, call this from "
                "another thread, or use the command."
            ) from error
        try:
            browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        except Error as error:
            raise OnnxpressError(
                f"{program} did not start ({first_line(error)}). Set {CHROMIUM_VARIABLE} to a Chromium that does."
            ) from error
        stack.callback(browser.close)
        yield browser
