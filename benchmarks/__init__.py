"""Benchmarks: `python -m benchmarks --help`, from the repository's root."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
