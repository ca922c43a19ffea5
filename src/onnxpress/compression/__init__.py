"""Compress a model to fit a precision and a budget: calibration, sensitivity analysis and precision fallback."""
