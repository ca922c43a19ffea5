"""`push`: upload a bundle to the Hugging Face Hub in one commit."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from onnxpress.arguments import PathLike, as_path
from onnxpress.bundle.card import REPO_PLACEHOLDER
from onnxpress.bundle.report import PUBLIC_MARK, REPORT
from onnxpress.errors import OnnxpressError
from onnxpress.export.hub_repo import HubRepo, Snapshot
from onnxpress.progress import Progress, silent
from onnxpress.results import PushResult
from onnxpress.runtime.bundle import Bundle, open_bundle
from onnxpress.runtime.manifest import MANIFEST, file_hash
from onnxpress.runtime.verification import fixed_files

_CARD = "README.md"
# The uploaded manifest gains this key: the hash of each file as it was sent. It tells the next push which are ours.
_PUSHED = "pushed"


def push(
    bundle: PathLike,
    repo: str,
    *,
    private: bool = False,
    with_report: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> PushResult:
    """Upload the files that the bundle's manifest lists to the model repository `repo`, creating it if need be.

    A report.html that was edited or may quote the user's data is uploaded only if `with_report` is set. `force`
    pushes a bundle whose hashes or checks fail, and replaces remote files that onnxpress did not write. A dry run
    needs no token and no network.
    """
    opened, remote = open_bundle(as_path(bundle)), HubRepo(repo)
    progress("Checking the bundle", None)
    with_report = with_report or _has_public_report(opened)
    names = [name for name in opened.manifest.hashes if with_report or name != REPORT]
    files: dict[str, Path | bytes] = {name: path for name in names if (path := opened.folder / name).is_file()}
    if _CARD in files:
        files[_CARD] = (opened.folder / _CARD).read_bytes().replace(REPO_PLACEHOLDER.encode(), repo.encode())
    hashes = {name: _hash(content) for name, content in files.items()}
    files[MANIFEST] = _with_record(opened.folder / MANIFEST, hashes)

    faults = _faults(opened, hashes)
    if faults and not force:
        raise OnnxpressError(
            f"{opened.folder} was not pushed: {'; '.join(faults)}. Build it again, or pass --force to push it as it is."
        )
    notes = [f"Forced, although {fault}." for fault in faults]
    notes += [f"{name} is not in the bundle." for name in (_CARD, REPORT) if name in names and name not in files]
    if not with_report and (opened.folder / REPORT).is_file():
        notes.append(f"{REPORT} is left out, since an old or edited one may quote your data; --with-report sends it.")
    sizes = {name: len(item) if isinstance(item, bytes) else item.stat().st_size for name, item in files.items()}
    if dry_run:
        return PushResult(repo, remote.url, None, private, sizes, (), tuple(notes))

    progress(f"Looking at {repo}", None)
    before = remote.open(private)
    if private and not before.private:
        raise OnnxpressError(
            f"{repo} exists and is public, so nothing was pushed. Make it private in its settings, choose another "
            "name, or leave out --private."
        )
    removed, overwritten = _compare(remote, before, hashes)
    if overwritten and not force:
        raise OnnxpressError(
            f"{repo} holds {', '.join(overwritten)}, which onnxpress did not write or which changed there since, so "
            "nothing was pushed. Choose another repository, or pass --force to replace them."
        )
    notes += [f"Forced: replaced {name}, which onnxpress did not write." for name in overwritten]

    progress("Uploading", None)
    commit = remote.commit(before, files, removed, f"Upload {', '.join(opened.manifest.models)} with onnxpress")
    if dropped := sorted(set(files) - set(remote.snapshot().files)):
        raise OnnxpressError(
            f"The Hub left {', '.join(dropped)} out of the commit. Take them out of the .gitignore of {repo}, "
            "and push again."
        )
    notes += ["The repository held all this already, so no commit was made."] if commit == before.commit else []
    return PushResult(repo, remote.url, commit, before.private, sizes, tuple(removed), tuple(notes))


def _has_public_report(bundle: Bundle) -> bool:
    return bundle.fault(REPORT) is None and PUBLIC_MARK.encode() in (bundle.folder / REPORT).read_bytes()


def _hash(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_hash(content)


def _with_record(manifest: Path, hashes: Mapping[str, str]) -> bytes:
    return (json.dumps(json.loads(manifest.read_bytes()) | {_PUSHED: hashes}, indent=1) + "\n").encode()


def _faults(bundle: Bundle, hashes: Mapping[str, str]) -> list[str]:
    faults = [
        f"{name} {fault}"
        for name in fixed_files(bundle)
        if hashes.get(name) != bundle.manifest.hashes[name] and (fault := bundle.fault(name))  # no second hashing
    ]
    return faults + [
        f"{precision} {'was not checked' if model.passed is None else 'fell short of its checks'} when it was built"
        for precision, model in bundle.manifest.models.items()
        if not model.passed
    ]


def _compare(remote: HubRepo, snapshot: Snapshot, hashes: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the files of an earlier push to remove, and other people's files that this push would overwrite.

    An earlier build's model must go: loaders would pair it with the new build's config and tokenizer.
    """
    earlier = _earlier_push(remote, snapshot) if MANIFEST in snapshot.files else {}
    overwritten, earlier = [MANIFEST] if earlier is None else [], earlier or {}
    there = {name: remote.file_hash(snapshot, name) for name in snapshot.files if name in hashes or name in earlier}
    removed = [name for name, digest in there.items() if name not in hashes and digest == earlier[name]]
    overwritten += [name for name in hashes if name in there and there[name] not in (hashes[name], earlier.get(name))]
    return sorted(removed), sorted(overwritten)


def _earlier_push(remote: HubRepo, snapshot: Snapshot) -> dict[str, str] | None:
    """Return the file hashes in the remote manifest, from its push or else its build, or None if it is invalid."""
    try:
        content = json.loads(remote.read(snapshot, MANIFEST))
        return dict(content.get(_PUSHED) or content["hashes"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
