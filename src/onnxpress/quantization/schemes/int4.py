"""int4: weights in blocks of four bits, and float activations in the graph."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.schemes.blockwise import block_format, multiply_blocks
from onnxpress.quantization.schemes.scheme import Multiplication, Scheme


def _multiply(job: Multiplication) -> ir.Value:
    assert isinstance(job.store.format, BlockFormat)
    return multiply_blocks(job, job.store.format)


SCHEME = Scheme("int4", ("block",), functools.partial(block_format, 4), _multiply)
