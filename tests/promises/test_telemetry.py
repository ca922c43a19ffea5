import os
import subprocess
import sys

import pytest

HUB = "from huggingface_hub import constants"
OURS = "import onnxpress; onnxpress.push"


@pytest.mark.parametrize("imports", [(HUB, OURS), (OURS, HUB)], ids=["hub first", "onnxpress first"])
def test_telemetry_is_off_whatever_was_imported_first(imports):
    program = [*imports, "import os; print(constants.HF_HUB_DISABLE_TELEMETRY, os.environ['ORT_DISABLE_TELEMETRY'])"]
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and "TRACK" not in name}
    printed = subprocess.check_output([sys.executable, "-c", "\n".join(program)], env=environment, text=True)
    assert printed.split() == ["True", "1"]
