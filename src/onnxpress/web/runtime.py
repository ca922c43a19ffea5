"""The pinned JavaScript runtime: fetched once, checked by its hashes, and kept in the user's cache."""

from __future__ import annotations

import errno
import http.client
import json
import shutil
import subprocess
import tarfile
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxpress.disk.cache import CACHE_VARIABLE, cache_folder
from onnxpress.disk.files import way_out
from onnxpress.disk.locks import scratch_folder
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.progress import Progress, silent
from onnxpress.runtime.manifest import SCRIPTS, file_hash

PAGES = Path(__file__).parent / "pages"
ADDRESSES = f"{SCRIPTS}/runtime.json"  # in a bundle: where its page finds the runtime
DEMO_NEEDS = ("transformers", "mjs", "wasm")  # Transformers.js has the rest of onnxruntime-web inside it

CDN = "https://cdn.jsdelivr.net/npm"
TRANSFORMERS_JS_VERSION = "4.3.2"
_TRANSFORMERS_JS = f"@huggingface/transformers@{TRANSFORMERS_JS_VERSION}"
_ONNXRUNTIME_WEB = "onnxruntime-web@1.31.0-dev.20260914-8d85527a0"  # the one that this Transformers.js pins
_NPM_SECONDS, _SILENT_SECONDS = 600, 60


@dataclass(frozen=True)
class RuntimeFile:
    package: str
    name: str  # in the package's dist folder
    sha256: str

    @property
    def url(self) -> str:
        return f"{CDN}/{self.package}/dist/{self.name}"


# Keyed by the names that the pages use. The asyncify build is the one that Transformers.js loads by default.
FILES = {
    "transformers": RuntimeFile(
        _TRANSFORMERS_JS, "transformers.min.js", "8b5a3171f8876bab2b1820a7d65eb87628e3d30bb5ea85b9dd398e76eb34decb"
    ),
    "ort": RuntimeFile(
        _ONNXRUNTIME_WEB, "ort.webgpu.min.mjs", "5dd65363be87d182ce0617665489cab4b78359cea9f04d813b2a423c9be651a1"
    ),
    "mjs": RuntimeFile(
        _ONNXRUNTIME_WEB,
        "ort-wasm-simd-threaded.asyncify.mjs",
        "0966b6105cd936744498aa60df7a22cbd47af3374dbc64a9ab561c08a71e3611",
    ),
    "wasm": RuntimeFile(
        _ONNXRUNTIME_WEB,
        "ort-wasm-simd-threaded.asyncify.wasm",
        "49871f5a4409519797e127440868a6d1923339d9185907f301a5b2a1d90af082",
    ),
}


class _FetchError(Exception):
    pass


def cached_runtime(progress: Progress = silent) -> dict[str, Path]:
    """Return the cached path of each of `FILES`, fetching any that is missing or damaged."""
    folder = cache_folder() / f"transformers.js-{TRANSFORMERS_JS_VERSION}"
    try:
        missing = [file for file in FILES.values() if not _is_whole(folder / file.name, file)]
        for package in dict.fromkeys(file.package for file in missing):
            progress(f"Fetching {package}", None)
            _fetch([file for file in missing if file.package == package], folder)
    except OSError as error:
        raise OnnxpressError(
            f"Cannot keep the JavaScript runtime in {folder}: {error.strerror}. {way_out(error)}, or set "
            f"{CACHE_VARIABLE} to another folder."
        ) from error
    return {role: folder / file.name for role, file in FILES.items()}


def _is_whole(path: Path, file: RuntimeFile) -> bool:
    return path.is_file() and file_hash(path) == file.sha256


def _fetch(files: Sequence[RuntimeFile], folder: Path) -> None:
    """Fetch `files` from the CDN, or with npm if it is installed, since npm knows the user's mirror and proxy."""
    npm = shutil.which("npm")
    with scratch_folder(folder / ".fetching", wait=True) as scratch:
        if all(_is_whole(folder / file.name, file) for file in files):  # the run that we waited for fetched them
            return
        try:
            if npm:
                _unpack_from_npm(npm, files, scratch)
            else:
                _download(files, scratch)
            if wrong := [file.name for file in files if not _is_whole(scratch / file.name, file)]:
                raise _FetchError(f"{wrong[0]} is not the pinned file: its SHA-256 differs")
        except _FetchError as error:
            raise OnnxpressError(
                f"Cannot fetch {files[0].package} {'with npm' if npm else f'from {CDN}'} ({error}). Check the "
                f"network, or copy the folder {folder} from a machine that has it."
            ) from error
        for file in files:
            (scratch / file.name).replace(folder / file.name)


def _unpack_from_npm(npm: str, files: Sequence[RuntimeFile], scratch: Path) -> None:
    command = [npm, "pack", "--ignore-scripts", "--loglevel=error", files[0].package]
    try:
        done = subprocess.run(
            command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, timeout=_NPM_SECONDS, check=False
        )
        packed = next(scratch.glob("*.tgz"), None)
        if done.returncode and b"ENOSPC" in done.stderr:
            raise OSError(errno.ENOSPC, "npm found no space left")
        if done.returncode or packed is None:
            raise _FetchError(" ".join(done.stderr.decode(errors="replace").split())[:300] or "it packed nothing")
        wanted = {f"package/dist/{file.name}": scratch / file.name for file in files}
        with tarfile.open(packed, "r|gz") as archive:
            for member in archive:
                if member.name in wanted and member.isfile() and (content := archive.extractfile(member)):
                    wanted[member.name].write_bytes(content.read())
    except (subprocess.TimeoutExpired, tarfile.TarError, EOFError) as error:
        raise _FetchError(first_line(error)) from error


def _download(files: Sequence[RuntimeFile], scratch: Path) -> None:
    for file in files:
        try:
            with urllib.request.urlopen(file.url, timeout=_SILENT_SECONDS) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise _FetchError(first_line(error)) from error
        (scratch / file.name).write_bytes(content)


def local_runtime(runtime: Mapping[str, Path]) -> dict[str, Path | bytes]:
    """Return the files that make a bundle's demo page load `runtime` instead of the CDN, by their bundle paths."""
    addresses = {role: f"./runtime/{runtime[role].name}" for role in DEMO_NEEDS}
    return {
        ADDRESSES: json.dumps(addresses, indent=1).encode(),
        f"{SCRIPTS}/runtime/NOTICE.txt": PAGES / "NOTICE.txt",
        **{f"{SCRIPTS}/runtime/{runtime[role].name}": runtime[role] for role in DEMO_NEEDS},
    }


def has_own_runtime(folder: Path) -> bool:
    return (folder / SCRIPTS / "runtime").is_dir()
