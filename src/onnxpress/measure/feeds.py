"""Inputs made up for a graph: valid ones, at shapes that tracing never saw."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.graph.ports import InputSpec
from onnxpress.graph.tensors import Array

_IMAGE_SIDE = 224
_SPECIAL_IDS = 4  # tokenizers put padding and the like first
LONGEST_CHECK = 2048
_FIRST_FRAME, _FRAME = 400, 320  # samples: a waveform's length is counted in the usual frames, of 20 ms at 16 kHz


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    padding: str = ""  # "right", "left", "holes", or none

    def describe(self, specs: Sequence[InputSpec]) -> str:
        if not has_length(specs):
            return f"batch of {self.batch}"
        padding = {"": "", "holes": ", holes in the mask"}.get(self.padding, f", {self.padding} padding")
        return f"{self.batch} x {self.length}{padding}"


def has_length(specs: Sequence[InputSpec]) -> bool:
    return any(isinstance(dim, str) for spec in specs if not _is_image(spec) for dim in spec.shape[1:])


def unseen_cases(specs: Sequence[InputSpec], max_length: int) -> list[Case]:
    """Each different shape and padding that the inputs allow."""
    batch = next((spec.shape[0] for spec in specs if len(spec.shape) > 1), "")
    length = next((spec.shape[1] for spec in specs if _is_mask(spec) and len(spec.shape) == 2), "")
    masked, longest = any(map(_is_mask, specs)), min(max_length, LONGEST_CHECK)
    wanted = [(1, 1, ""), (2, 13, ""), (5, 23, "right"), (4, 17, "left"), (2, 11, "holes"), (2, longest, "right")]
    if not has_length(specs) and not masked:
        wanted = [(1, 1, ""), (2, 1, "")]
    cases = [
        Case(
            batch if isinstance(batch, int) else rows,
            length if isinstance(length, int) else min(columns, longest),
            padding if masked else "",
        )
        for rows, columns, padding in wanted
    ]
    return list(dict.fromkeys(cases))


def make_feed(specs: Sequence[InputSpec], case: Case, pad_id: int | None = None, seed: int = 0) -> dict[str, Array]:
    if any(spec.name == "input_values" and isinstance(spec.shape[-1], str) for spec in specs if spec.shape):
        case = dataclasses.replace(case, length=_FIRST_FRAME + (case.length - 1) * _FRAME)
    random = np.random.default_rng([seed, case.batch, case.length])
    real = _real_tokens(case, random)
    feed = {}
    for spec in specs:
        shape = _shape(spec, case)
        if _is_mask(spec):
            values = real if shape == real.shape else np.ones(shape)
        elif spec.dtype.kind not in "iu":
            values = random.standard_normal(shape) if spec.dtype.kind == "f" else np.zeros(shape)
        elif "position" in spec.name and shape == real.shape:
            values = np.maximum(real.cumsum(1) - 1, 0)
        elif spec.limit is not None:
            values = random.integers(_SPECIAL_IDS if spec.limit > 4 * _SPECIAL_IDS else 0, spec.limit, shape)
            if pad_id is not None and spec.name == "input_ids" and shape == real.shape:
                values = np.where(real, values, pad_id)
        elif "len" in spec.name:
            values = np.full(shape, case.length)
        else:  # nothing says what is valid, but 0 and 1 nearly always are
            values = random.integers(0, min(2, case.length), shape)
        feed[spec.name] = np.asarray(values).astype(spec.dtype)
    return feed


def feed_like(specs: Sequence[InputSpec], example: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """A made-up feed in the shapes of `example`, with none of its values."""
    fixed = [dataclasses.replace(spec, shape=example[spec.name].shape) for spec in specs if spec.name in example]
    lengths = [int(dim) for spec in fixed for dim in spec.shape[1:2]]
    return make_feed(fixed, Case(1, min(lengths, default=1)), seed=seed)


def _is_mask(spec: InputSpec) -> bool:
    return "mask" in spec.name.lower()


def _is_image(spec: InputSpec) -> bool:
    return len(spec.shape) == 4 and spec.dtype.kind == "f" and "past" not in spec.name


def _shape(spec: InputSpec, case: Case) -> tuple[int, ...]:
    def length(axis: int, name: str) -> int:
        if axis == 0:
            return case.batch
        if _is_image(spec):
            return 3 if axis == 1 and not isinstance(spec.shape[3], int) else _IMAGE_SIDE
        return 0 if "past" in spec.name and "past" in name else case.length

    return tuple(dim if isinstance(dim, int) else length(axis, dim) for axis, dim in enumerate(spec.shape))


def _real_tokens(case: Case, random: np.random.Generator) -> Array:
    lengths = random.integers(1, case.length + 1, (case.batch, 1))
    lengths[0] = case.length if case.batch > 1 else max(1, case.length // 2)
    real = np.arange(case.length) < (lengths if case.padding else np.full_like(lengths, case.length))
    if case.padding == "holes":
        return random.permuted(real, axis=1)
    return real[:, ::-1] if case.padding == "left" else real
