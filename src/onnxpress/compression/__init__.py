"""Fitting a precision to a model and its data: calibration, sensitivity, and the search for a plan."""
