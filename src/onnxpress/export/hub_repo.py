"""A model repository on the Hub that a bundle is pushed to."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from onnxpress.disk.files import disk_failure, way_out
from onnxpress.errors import OnnxpressError

_SIGN_IN = "Sign in with `hf auth login`, or set HF_TOKEN, using a token that may write."


@dataclass(frozen=True)
class Snapshot:
    commit: str | None
    private: bool
    files: dict[str, str | None]  # each file's SHA-256, or None if it is not in large-file storage


class HubRepo:
    """A model repository on the Hub. The constructor sends no request."""

    def __init__(self, name: str) -> None:
        try:
            validate_repo_id(name)
        except hub_errors.HFValidationError:
            is_valid = False
        else:
            is_valid = "/" in name
        if not is_valid:
            raise OnnxpressError(f"{name!r} is not a repository's id. Give it as owner/name.")
        self.name, self._api = name, huggingface_hub.HfApi()
        self.url = f"{self._api.endpoint}/{name}"

    def open(self, private: bool) -> Snapshot:
        """Create the repository unless it exists. One that exists keeps its visibility."""
        if huggingface_hub.get_token() is None:
            raise OnnxpressError(f"Pushing needs a Hugging Face token, and there is none. {_SIGN_IN}")
        with self._explained():
            # With None, visibility follows the organisation's default.
            self._api.create_repo(self.name, private=private or None, exist_ok=True)
        return self.snapshot()

    def snapshot(self) -> Snapshot:
        with self._explained():
            info = self._api.model_info(self.name, files_metadata=True)
        files = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}
        return Snapshot(info.sha, bool(info.private), files)

    def read(self, snapshot: Snapshot, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as cache, self._explained():
            return Path(
                self._api.hf_hub_download(self.name, name, revision=snapshot.commit, cache_dir=cache)
            ).read_bytes()

    def file_hash(self, snapshot: Snapshot, name: str) -> str:
        return snapshot.files[name] or hashlib.sha256(self.read(snapshot, name)).hexdigest()

    def commit(self, parent: Snapshot, files: Mapping[str, Path | bytes], removed: Sequence[str], message: str) -> str:
        """Commit and return the hash, which is `parent`'s if nothing changed. Raise if `parent` is not the head."""
        with self._explained():
            operations: list[huggingface_hub.CommitOperation] = [
                *(huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()),
                *(huggingface_hub.CommitOperationDelete(name, is_folder=False) for name in removed),
            ]
            return self._api.create_commit(
                self.name, operations, commit_message=message, parent_commit=parent.commit
            ).oid

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.OfflineModeIsEnabled as error:
            raise OnnxpressError(f"Cannot push to {self.name} while HF_HUB_OFFLINE is set. Unset it.") from error
        except Exception as error:  # the HTTP client's and the uploader's own errors come through as they are
            raise OnnxpressError(self._explanation(error)) from error

    def _explanation(self, error: Exception) -> str:
        if failure := disk_failure(error):
            place = failure.filename or tempfile.gettempdir()
            return f"Cannot use {place}: {failure.strerror}. {way_out(failure)}, and push again."
        refusal = error if isinstance(error, hub_errors.HfHubHTTPError) else error.__cause__
        said = " ".join(str(error).split())[:300] or type(error).__name__
        if not isinstance(refusal, hub_errors.HfHubHTTPError):
            if isinstance(error, ValueError):
                return f"Cannot push to {self.name}: {said}. Correct that and push again."
            return f"Cannot reach {self._api.endpoint} ({said}). Check the network connection, and push again."
        status, reason = refusal.response.status_code, refusal.server_message or said
        if status == 401:
            return f"The Hub does not accept your token. {_SIGN_IN}"
        if status in (403, 404):
            return f"Your token may not write to {self.name} ({reason}). Check the owner's name. {_SIGN_IN}"
        if status == 412:
            return f"Someone committed to {self.name} during the upload, so nothing was changed. Push again."
        if isinstance(error, ValueError):  # only the client's own message lists what is wrong with a card
            return f"The Hub refused the push: {said}. Correct that and push again."
        return f"The Hub refused the push (status {status}: {reason}). Push again once that is settled."
