"""The time that a file's matrix products alone would take at the best int8 rate that this machine reaches."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from onnxpress.evaluation.timing import timed
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import Tensors

_ROWS, _DEPTH, _COLUMNS = 384, 768, 1536


def int8_rate(threads: int) -> float:
    """Operations a second, for one product that fits in the cache."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g (uint8[{_ROWS},{_DEPTH}] x) => (int32[{_ROWS},{_COLUMNS}] y) {{ y = MatMulInteger(x, w) }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((_DEPTH, _COLUMNS), np.int8), "w"))
    session, feed = Session(model.SerializeToString(), threads=threads), {"x": np.ones((_ROWS, _DEPTH), np.uint8)}
    return 2 * _ROWS * _DEPTH * _COLUMNS / min(timed(lambda: session(feed)) for _ in range(100))


def operations(path: Path, feeds: Sequence[Tensors], scratch: Path) -> int:
    """Multiplications and additions in the products with weights and in attention, from the shapes that ran."""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    session = ort.InferenceSession(str(path), options)
    for feed in feeds:
        session.run(None, {item.name: feed[item.name] for item in session.get_inputs()})
    profile = Path(session.end_profiling())
    events = [event["args"] for event in json.loads(profile.read_bytes()) if event["name"].endswith("_kernel_time")]
    profile.unlink()
    total = 0
    for event in events:
        inputs, outputs = (
            [next(iter(item.values())) for item in event[f"{side}_type_shape"]] for side in ("input", "output")
        )
        if event["op_name"] in ("MatMulIntegerToFloat", "MatMul", "Gemm", "FusedMatMul"):
            total += 2 * math.prod(outputs[0]) * inputs[0][-1]
        elif event["op_name"] == "MultiHeadAttention":
            total += 4 * math.prod(inputs[0]) * inputs[1][1]
    return total
