"""Work done in a real process, which can be signalled and killed. Forked from one that has the imports, it is cheap."""

import contextlib
import itertools
import multiprocessing
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from onnxpress.bundle.staging import staged
from onnxpress.cli import main
from onnxpress.evaluation import evaluator

PATIENCE = 300  # seconds; only a test that hangs waits this long
_IMPORTS = [
    *(f"onnxpress.pipeline.{name}" for name in ("build", "optimize", "quantize", "verify")),
    "onnxpress.runtime.model",
    *("onnxpress.cli.commands", "onnxpress.cli.rendering", "huggingface_hub._snapshot_download", "filelock", "pytest"),
]


def context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork and POSIX signals")
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(_IMPORTS)
    return forking


def start(work, *arguments):
    """`work` has to be in a module that can be imported by name, which a test's is not."""
    process = context().Process(target=_prepared, args=(work, *arguments), daemon=True)
    process.start()
    return process


def status(process):
    process.join(PATIENCE)
    process.kill()
    return process.exitcode


def _prepared(work, *arguments):
    evaluator._TIMING_SECONDS = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner in the background ignores these
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    work(*arguments)


class _Watched:
    def __init__(self, file, on_text):
        self._file, self._on_text = file, on_text

    def write(self, text):
        self._file.write(text)
        self._on_text(text)

    def __getattr__(self, name):
        return getattr(self._file, name)


def run_command(words, log, on_text=lambda text: None):
    """The command, with all that it says in the file `log`."""
    sys.argv = ["onnxpress", *map(str, words)]
    with log.open("w", buffering=1) as file:
        watched = _Watched(file, on_text)
        with contextlib.redirect_stdout(file), contextlib.redirect_stderr(watched):
            main()


def signalled_at_stage(words, log, stage, number):
    run_command(words, log, lambda text: text == stage and os.kill(os.getpid(), number))


def meeting_at_each_end(words, log, barrier):
    """Of two commands that start at the same instant, neither writes before the other has ended or is as far."""
    barrier.wait(PATIENCE)
    run_command(words, log, lambda text: re.search("^Error|Writing the bundle", text) and barrier.wait(PATIENCE))


def publish(bundle, output):
    with staged(output) as stage:
        shutil.copytree(bundle, stage.bundle, dirs_exist_ok=True)


def publish_killed_at_step(bundle, output, step):
    steps = itertools.count()

    def die(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die)
    publish(bundle, output)


def publish_in_turn(bundles, output, rounds):
    for bundle in bundles * rounds:
        publish(bundle, output)


class Stuck:
    def stay(self, pid_file):
        Path(f"{pid_file}.new").write_text(str(os.getpid()))
        Path(f"{pid_file}.new").replace(pid_file)
        signal.pause()


def ask_a_stuck_worker(pid_file):
    from onnxpress.runtime.workers import in_own_process

    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    with in_own_process(Stuck) as worker:
        worker.ask("stay", pid_file)


def use_only_this_hub(patch, url, cache):
    import httpx2
    from huggingface_hub import constants, file_download

    send = httpx2.Client.send

    def send_only_there(client, request, **options):
        if not str(request.url).startswith(f"{url}/"):
            pytest.fail(f"A request for {request.url} would leave the stand-in.")
        return send(client, request, **options)

    patch.setattr(httpx2.Client, "send", send_only_there)
    patch.setattr(file_download.time, "sleep", lambda seconds: None)
    patch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        patch.setattr(constants, name, value)


def fetch(model):
    from onnxpress.export.hub import find_files
    from onnxpress.export.source import SourceOptions

    checkpoint = find_files(SourceOptions(model))
    checkpoint.fetch_weights()
    return checkpoint.folder


def fetch_from(model, url, cache):
    use_only_this_hub(pytest.MonkeyPatch(), url, cache)
    try:
        fetch(model)
    except KeyboardInterrupt:
        sys.exit(130)
