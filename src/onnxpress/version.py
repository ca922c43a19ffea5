"""The version of onnxpress."""

__version__ = "0.3.0"
