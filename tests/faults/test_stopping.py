"""Real signals and closed pipes. The earlier output stays whole, and the next run clears what is left."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import own_process
import psutil
import pytest
from own_process import PATIENCE, start, status
from tiny_models import command, snapshot

import onnxpress
from onnxpress.cli import commands
from onnxpress.pipeline.loaded_models import EACH_ENGINE, files_as_loaded

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def hidden(folder):
    return sorted(path.name for path in folder.rglob(".*"))


def test_a_signal_at_any_stage(job, tmp_path, capsys):
    job.reset()
    stages, log = dict.fromkeys(command(capsys, *job.words).err.splitlines()), tmp_path / "log"
    assert "Writing..." in stages or "Step 6 of 6: Writing the bundle..." in stages
    before, others = job.reset(), itertools.cycle([signal.SIGTERM, signal.SIGHUP])
    for stage in stages:
        for number in (signal.SIGINT, next(others)):
            assert status(start(own_process.signalled_at_stage, job.words, log, stage, number)) == 128 + number
            last = "Interrupted." if number == signal.SIGINT else f"Stopped by {number.name}."
            assert log.read_text().endswith(f"{last}\n") and "Traceback" not in log.read_text()
            assert (snapshot(job.folder), hidden(job.folder)) == (before, [])
    for stage in stages:  # each of these starts on what the last one left
        assert status(start(own_process.signalled_at_stage, job.words, log, stage, signal.SIGKILL)) == -signal.SIGKILL
        assert before.items() <= snapshot(job.folder).items()
    assert hidden(job.folder)
    job.call()
    assert hidden(job.folder) == []


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_at_any_step_of_the_move_leaves_one_whole_bundle(bundles, tmp_path, replacing):
    whole, outcomes = [snapshot(bundles[0]) if replacing else {}, snapshot(bundles[1])], set()
    for step in itertools.count():
        output = tmp_path / str(step)
        shutil.copytree(bundles[0], output) if replacing else output.mkdir()
        if not status(start(own_process.publish_killed_at_step, bundles[1], output, step)):
            break
        read = shutil.copytree(output, tmp_path / f"read{step}")
        files_as_loaded(str(read), (), EACH_ENGINE)
        outcomes.add(whole.index({name: data for name, data in snapshot(read).items() if str(name)[0] != "."}))
        own_process.publish(bundles[0], output)
        assert (snapshot(output), hidden(output)) == (snapshot(bundles[0]), [])
    assert outcomes == {0, 1}


def test_a_worker_does_not_outlive_a_killed_build(tmp_path):
    parent = start(own_process.ask_a_stuck_worker, tmp_path / "pid")
    while parent.is_alive() and not (tmp_path / "pid").exists():
        time.sleep(0.05)
    worker = psutil.Process(int((tmp_path / "pid").read_text()))
    parent.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    if not any(has_ended() or time.sleep(0.1) for _ in range(PATIENCE * 10)):
        worker.kill()
        pytest.fail("The worker went on.")


def wrapped_by_a_library():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException as error:
        raise ImportError("initialization failed") from error


def dropped_by_a_finalizer():
    type("Mortal", (), {"__del__": lambda self: signal.raise_signal(signal.SIGTERM)})()
    for _ in range(PATIENCE * 100):
        time.sleep(0.01)


@pytest.mark.parametrize("work", [wrapped_by_a_library, dropped_by_a_finalizer])
def test_a_signal_whose_exception_goes_astray(work, monkeypatch, capsys):
    monkeypatch.setattr(commands, "app", lambda prog_name: work())
    done = command(capsys)
    assert (done.status, done.err) == (143, "Stopped by SIGTERM.\n")


def test_ctrl_c_while_the_command_is_imported():
    script = """if True:
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and signal.raise_signal(2))
        import onnxpress.__main__"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_the_command_without_a_word(unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    words, environment = [sys.executable, "-m", "onnxpress", "--version"], os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE, env=environment, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_closed_pipe_for_the_progress_is_not_blamed_on_the_output(job):
    def progress(stage, done):
        if "Writing" in stage:
            raise BrokenPipeError

    before = job.reset()
    with pytest.raises(BrokenPipeError):
        job.call(progress=progress)
    assert snapshot(job.folder) == before


def test_an_interrupted_first_build_leaves_no_folder(model, tmp_path):
    def progress(stage, done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        onnxpress.build(model, tmp_path / "new/out", progress=progress)
    assert not list(tmp_path.iterdir())
