"""Keep a convolutional network's first layers in float, if int8 would lose the detail of dark photographs there.

Static ranges must hold the edges in a bright picture. Those in a dark one are a tenth as large, so they span only a few
quantization levels, whatever range is chosen. Deeper layers are safe, as the network has normalised the light by then.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence

from onnxpress.compression.calibration import Calibrated
from onnxpress.compression.search import with_raised
from onnxpress.compression.tuner import Tuner
from onnxpress.data.built_in import is_darkened
from onnxpress.evaluation.fidelity import Reference
from onnxpress.graph.layers import convolution_at
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.qdq import STATIC

_TOLERATED_DB = 3.0  # how much lower the SQNR of dark samples may be than that of the others
_LEAST_GAIN_DB, _NEARLY_DB = 2.0, 1.0
_MOST_LAYERS = 0.25  # of the convolutions; with more in float, little of int8's speed would be left


def layers_for_the_dark(tuner: Tuner, base: Calibrated) -> tuple[Sequence[str], float]:
    """Return the fewest leading convolutions that, in float, bring dark samples near the rest, and the dB gained."""
    validation = tuner.validation
    is_dark = [is_darkened(sample) for sample in validation.samples]
    if not any(is_dark):
        return (), 0.0
    dark = Reference(
        validation.processor,
        list(itertools.compress(validation.samples, is_dark)),
        list(itertools.compress(validation.expected, is_dark)),
    )
    found = (convolution.name for node in base.graph.graph if (convolution := convolution_at(node)))
    names = [name for name in found if name in base.plan and base.plan[name].scheme == STATIC]

    def first(count: int) -> Plan:
        return with_raised(base.plan, dict.fromkeys(names[:count]))

    @functools.cache
    def dark_db(count: int) -> float:
        return tuner.sqnr(dark, base, first(count))

    answers = validation.answers(tuner.open(base, base.plan))
    before = validation.db(answers, is_dark)
    wanted = validation.db(answers, [not flag for flag in is_dark]) - _TOLERATED_DB
    counts = range(1, int(len(names) * _MOST_LAYERS) + 1)
    most = bisect.bisect_left(counts, True, key=lambda count: not tuner.fits(base, first(count)))
    if before >= wanted or not most or dark_db(most) < before + _LEAST_GAIN_DB:
        return (), 0.0
    wanted = min(wanted, dark_db(most) - _NEARLY_DB)
    count = counts[bisect.bisect_left(counts[:most], True, key=lambda count: dark_db(count) >= wanted)]
    return names[:count], dark_db(count) - before
