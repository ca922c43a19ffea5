"""Two writers of one output, and readers beside a writer."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import own_process
import pytest
from own_process import start, status
from tiny_models import save_chain_data, snapshot

import onnxpress
from onnxpress import OnnxpressError
from onnxpress.disk import locks
from onnxpress.runtime import publishing
from onnxpress.runtime.bundle import read_one_version


def test_of_two_builds_that_start_at_once_one_is_refused(model, tmp_path):
    barrier, output = own_process.context().Barrier(2), tmp_path / "out"
    words = ["build", model, "-o", output, "--data", save_chain_data(tmp_path / "rows.npz")]
    logs = [tmp_path / "first", tmp_path / "second"]
    statuses = list(map(status, [start(own_process.meeting_at_each_end, words, log, barrier) for log in logs]))
    assert sorted(statuses) == [0, 2]
    assert logs[statuses.index(2)].read_text().startswith("Error: Another build is writing")
    assert onnxpress.verify(output).passed and not list(output.glob(".*"))


def test_a_second_writer_is_refused_and_does_the_first_no_harm(job):
    refusals = []

    def intrude(stage, done):
        if "Writing" in stage and not refusals:
            with pytest.raises(OnnxpressError, match=r"Another \w+ is writing") as refusal:
                job.call()
            refusals.append(refusal)

    before = job.reset()
    job.call(progress=intrude)
    assert refusals and snapshot(job.folder) != before and not list(job.folder.glob(".*"))


def test_a_lock_has_one_holder_although_its_file_comes_and_goes(tmp_path):
    inside = threading.Lock()

    def hold(number):
        with locks.locked(tmp_path / "lock", wait=True):
            assert inside.acquire(blocking=False)
            (tmp_path / "work").write_text("")
            inside.release()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(hold, range(300)))
    assert not (tmp_path / "lock").exists()


def test_a_file_system_without_locks_is_used_with_a_warning(bundles, old, monkeypatch):
    def refuse(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    warnings = []
    monkeypatch.setattr(filelock, "lock_descriptor", refuse)
    monkeypatch.setattr(locks, "_warn_of_no_locks", lambda: warnings.append(True))
    own_process.publish(bundles[1], old)
    assert warnings and snapshot(old) == snapshot(bundles[1])


def test_load_always_gets_a_whole_bundle_while_another_process_replaces_it(made_up, tmp_path):
    versions = [made_up["text"], made_up["pair"]]  # their files have the same names
    output = shutil.copytree(versions[0], tmp_path / "out")
    whole = [onnxpress.run(version, "b", query="a") for version in versions]
    writer, answers = start(own_process.publish_in_turn, versions, output, 20), []
    while writer.is_alive() or not answers:
        answers.append(onnxpress.run(output, "b", query="a"))
    assert status(writer) == 0
    assert all(answer in whole for answer in answers)


def test_a_reader_starts_again_if_the_bundle_is_replaced_under_it(bundles, old):
    def read(bundle):
        if "fp16" in bundle.manifest.models:
            own_process.publish(bundles[1], old)
        return bundle.model_path()

    assert read_one_version(old, read) == old / "onnx/model.onnx"


def test_a_reader_leaves_the_move_to_a_build_that_lives(bundles, old, monkeypatch):
    monkeypatch.setattr(publishing, "_PATIENCE_SECONDS", 0)
    shutil.copytree(bundles[1], old / ".onnxpress-ready")
    with locks.locked(old / ".onnxpress-working.lock"), pytest.raises(OnnxpressError, match="is moving its files"):
        onnxpress.load(old)
    assert onnxpress.load(old).precision == "fp32"
