"""Inference with a bundle. It needs NumPy, ONNX Runtime, tokenizers and media decoding, but no build-time library.

The builder uses it too. Calibration, the checks and `load` open a folder through the same code.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime and its plug-ins read this once, as they load
