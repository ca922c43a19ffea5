"""What the benchmarks find."""

from __future__ import annotations

import math
from dataclasses import dataclass

OURS, OUR_FILE = "onnxpress", "Its file in ONNX Runtime"
PYTORCH, FLOAT, CTRANSLATE2 = "PyTorch", "ONNX fp32", "CTranslate2"
QUANTIZED = ("ONNX Runtime int8", "ONNX Runtime int8 by channel")
OPENVINO_FLOAT, OPENVINO_INT8 = "OpenVINO", "OpenVINO int8"


@dataclass(frozen=True)
class Heat:
    """One workload at one thread count, in milliseconds for each sample."""

    workload: str
    threads: int
    times: dict[str, float]
    limit: float

    def fastest(self, *names: str) -> float:
        return min(self.times.get(name, math.inf) for name in names)

    @property
    def lead(self) -> float:
        return self.fastest(*(name for name in self.times if name not in (OURS, OUR_FILE))) / self.times[OURS]


@dataclass(frozen=True)
class Race:
    model: str
    heats: list[Heat]
    db: dict[str, float]
    megabytes: dict[str, float]
    rates: dict[int, float]  # int8 operations a second, by thread count

    @property
    def short_name(self) -> str:
        return self.model.rpartition("/")[2][:24]


@dataclass(frozen=True)
class Pass:
    """One program's pass over the large model."""

    name: str
    seconds: float
    peak: int
    written: int
