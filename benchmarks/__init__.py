"""Benchmarks: `python -m benchmarks --help`, from the repository's root."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
