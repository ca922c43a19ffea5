"""One build as users run it: the command, in a process of its own, where none of conftest's patches reach."""

import json
import os
import subprocess
import sys

import pytest
import transformers
from tiny_models import save_bert


def onnxpress(*words):
    ours = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ORT_DISABLE_TELEMETRY")
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(
        [sys.executable, "-m", "onnxpress", *words], env=variables, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_default_build_passes_and_answers_as_transformers(tmp_path):
    folder = save_bert(tmp_path / "model", "BertForSequenceClassification")
    assert "Passed." in onnxpress("build", folder, "-o", tmp_path / "out")
    assert "Passed." in onnxpress("verify", tmp_path / "out")
    (ours,) = json.loads(onnxpress("run", tmp_path / "out", "the good film", "--json"))
    (theirs,) = transformers.pipeline("text-classification", str(folder))("the good film")
    assert ours["labels"][0] == pytest.approx(theirs, abs=0.02)
