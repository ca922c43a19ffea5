"""Benchmarks: `python -m benchmarks --help`, from the repository's root."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF send nothing if they cannot import this
