"""Long work says how far it is, in a log as well as in a terminal."""

import re
import sys

from released_bundles import KEPT
from tiny_models import command, random_chain

from onnxpress.cli import display


def test_a_build_counts_its_steps_from_the_first_to_the_last(tmp_path, capsys):
    log = command(
        capsys, "build", random_chain(tmp_path / "m.onnx"), "-o", tmp_path / "out", "--precision", "fp32,int8"
    ).err
    steps = [tuple(map(int, found)) for found in re.findall(r"^Step (\d+) of (\d+): ", log, re.MULTILINE)]
    assert len(steps) == len(log.splitlines()) and steps == sorted(steps)
    assert (steps[0], steps[-1]) == ((1, 7), (7, 7))


def test_a_bulk_run_logs_its_speed_and_the_time_left_but_not_at_every_batch(tmp_path, capsys, monkeypatch):
    (tmp_path / "in.txt").write_text("the good film\n" * 1500)
    words = ("run", KEPT / "format-2/embedder", "--data", tmp_path / "in.txt", "-o", tmp_path / "out.npy")
    monkeypatch.setattr(display, "_LOG_SECONDS", 3600)
    quiet = command(capsys, *words).err
    assert "left" not in quiet and re.search(r"Ran 1,500 rows \([\d,.]+ rows a second\)", quiet)
    monkeypatch.setattr(display, "_LOG_SECONDS", 0)
    assert re.search(r"1,024 done, [\d,.]+ rows a second, 0:00:\d\d left", command(capsys, *words).err)


def test_a_terminal_gets_a_bar_with_the_stage_as_plain_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with display.showing_progress("Starting", animated=False) as progress:
        progress("Reading [red]a\x1b]0;title\x07", 0.5)
    shown = capsys.readouterr().err
    assert "Reading [red]a" in shown and "\x1b]0;" not in shown
