"""The quantization schemes: how a weight is stored, and which operators multiply by it."""

from __future__ import annotations

from onnxpress.precisions import Precision
from onnxpress.quantization.schemes.int8 import INT8
from onnxpress.quantization.schemes.scheme import Scheme
from onnxpress.quantization.schemes.weight_only import INT4, INT8_WEIGHTS
from onnxpress.quantization.settings import Settings

SCHEMES = (INT8, INT8_WEIGHTS, INT4)


def find_scheme(name: str) -> Scheme:
    return next(scheme for scheme in SCHEMES if scheme.name == name)


def quantizes_activations(settings: Settings) -> bool:
    name = settings.precision.scheme
    return name is not None and find_scheme(name).quantizes_activations


def takes_block_size(precision: Precision) -> bool:
    """Whether `build` stores every weight of this precision in blocks, so that --block-size applies."""
    return precision.scheme is not None and find_scheme(precision.scheme).granularities == ("block",)
