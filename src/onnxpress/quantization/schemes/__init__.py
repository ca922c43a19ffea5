"""One file for each way of storing a weight and multiplying by it."""

from __future__ import annotations

from onnxpress.quantization.schemes import int4, int8, int8_weights
from onnxpress.quantization.schemes.scheme import Scheme

SCHEMES = (int8.SCHEME, int8_weights.SCHEME, int4.SCHEME)


def find_scheme(name: str) -> Scheme:
    return next(scheme for scheme in SCHEMES if scheme.name == name)
