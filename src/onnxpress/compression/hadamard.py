"""Hadamard rotation, as in QuaRot (arXiv 2404.00456): spread a token's outliers over neighbouring channels.

x @ W == (x @ H) @ (H.T @ W) for an orthogonal H. After a gated activation the outliers lie in other channels for each
token, so per-channel smoothing cannot remove them. Rotation costs a small matmul, and is used only if the budget needs
it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.compression.statistics import Statistics
from onnxpress.graph.edit import Builder, weight_of
from onnxpress.graph.layers import Linear
from onnxpress.graph.tensors import InMemory
from onnxpress.runtime.tensors import Array

BLOCK = 64
MIXER = "channel_mixer"  # the matrix's name in the graph


def _hadamard() -> Array:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < BLOCK:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(np.sqrt(BLOCK))


_HADAMARD = _hadamard()  # it is its own transpose


def mixed(values: Array) -> Array:
    """Apply the Hadamard rotation to each block of `BLOCK` channels along the last axis."""
    result: Array = (values.reshape(-1, BLOCK) @ _HADAMARD).reshape(values.shape)
    return result


def mixed_statistics(seen: Statistics) -> Statistics:
    rows = mixed(seen.rows)
    covariance = None if seen.covariance is None else mixed(mixed(seen.covariance).T)
    variance = rows.var(0) if covariance is None else np.maximum(np.diag(covariance), 0)
    return dataclasses.replace(
        seen,
        mean=mixed(seen.mean),
        variance=variance,
        low=rows.min(0),
        high=rows.max(0),
        rows=rows,
        covariance=covariance,
    )


def mix(build: Builder, linears: Sequence[Linear]) -> None:
    """Rotate the shared input of `linears`, and their weights to match. The graph's outputs do not change."""
    x = linears[0].input
    matrix = build.graph.initializers.get(MIXER) or build.weight(MIXER, _HADAMARD)
    blocks = build.op("MatMul", build.op("Reshape", x, [-1, BLOCK]), matrix)
    result = build.op("Reshape", blocks, build.op("Shape", x))
    result.dtype = ir.DataType.FLOAT
    for linear in linears:
        linear.node.replace_input_with(0, result)
        linear.weight.const_value = InMemory(mixed(weight_of(linear.weight).read().T).T)
