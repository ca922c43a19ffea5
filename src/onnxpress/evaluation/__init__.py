"""Choose samples, and check a model's outputs, fidelity and speed against the original model's."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime and its plug-ins read this once, as they load
