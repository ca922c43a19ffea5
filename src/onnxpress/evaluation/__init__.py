"""Running models and comparing them. The only user of ONNX Runtime."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime and its plug-ins read this once, as they load
