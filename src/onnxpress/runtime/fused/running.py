"""Run a fused program: copy its inputs into a workspace, run the kernels, and copy out the results."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import numpy as np

from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.fusion import fuse
from onnxpress.runtime.fused.kernels.attention import scratch_floats
from onnxpress.runtime.fused.kernels.driver import Job
from onnxpress.runtime.fused.kernels.instruction_sets import MOST_PANEL, MOST_TILE_ROWS, InstructionSet
from onnxpress.runtime.fused.kernels.phases import LINE_WORDS
from onnxpress.runtime.fused.schedule import Schedule
from onnxpress.runtime.fused.sequences import Group, groups_of
from onnxpress.runtime.fused.team import team
from onnxpress.runtime.fused.weights import Weights
from onnxpress.runtime.tensors import Array, Tensors

_GROUP_TOKENS = 128  # a group of sequences has about this many tokens for each thread
_BAND_ROWS = 144
_FEW_WEIGHTS = 1 << 20  # bytes; with fewer, a short input finishes before another thread can wake
_KEPT_BYTES = 1 << 25  # a larger workspace is freed after its call
_REMEMBERED_LENGTHS = 1024


@dataclass(frozen=True)
class _Workspace:
    """Reusable scratch memory, which serves one call at a time."""

    matrix: Array
    bands: Array  # a row for each thread
    rows: int
    keys: int
    addresses: tuple[int, int]


class RunningProgram:
    """A compiled, thread-safe program. It raises ValueError if the program or its input is invalid."""

    def __init__(self, program: p.Program, weights: Weights, instructions: InstructionSet, threads: int) -> None:
        self._tokens, self._instructions, self._threads = program.tokens, instructions, threads
        self._schedule = schedule = Schedule(fused := fuse(program, weights, instructions.panel), instructions)
        self._inputs = [(port, schedule.columns(rows)) for port, rows in fused.inputs]
        self._outputs = [(port, rows.buffer.rows_each, schedule.columns(rows)) for port, rows in fused.outputs]
        counters = Job.GIVEN + 2 * len(schedule.given) + LINE_WORDS
        self._blank = job = (ctypes.c_int64 * (counters + (2 + threads) * LINE_WORDS))()
        job[Job.STAGES], job[Job.CALLS] = memory.address(schedule.stages), memory.address(schedule.calls)
        job[Job.STAGE_COUNT], job[Job.BAND_ROWS] = schedule.stage_count, _BAND_ROWS
        job[Job.COUNTERS] = counters
        self._idle: list[_Workspace] = []
        self._lone_groups: dict[tuple[bytes, ...], list[Group]] = {}

    def __call__(self, values: Tensors) -> dict[str, Array]:
        groups = self._groups(values)
        batch, tokens = groups[-1].sequences.stop, groups[-1].tokens.stop
        inputs = [_as_rows(values[port.name], port, batch, tokens) for port, _ in self._inputs]
        outputs = [
            np.empty((batch * each or tokens, columns.stop - columns.start), np.float32)
            for _, each, columns in self._outputs
        ]
        workspace = self._workspace(groups)
        for group in groups:
            for (port, columns), array in zip(self._inputs, inputs, strict=True):
                rows = group.rows(port.rows_each)
                workspace.matrix[: len(rows), columns] = array[rows.start : rows.stop]
            self._run(group, values, workspace)
            for (_, each, columns), array in zip(self._outputs, outputs, strict=True):
                rows = group.rows(each)
                array[rows.start : rows.stop] = workspace.matrix[: len(rows), columns]
        for (port, _), array in zip(self._inputs, inputs, strict=True):
            if not np.isfinite(array).all():
                self._spoil(groups, np.any(~np.isfinite(array), axis=1), port.rows_each, outputs)
        if workspace.matrix.nbytes <= _KEPT_BYTES:
            self._idle.append(workspace)
        return {
            port.name: _shaped(array, port, batch) for (port, *_), array in zip(self._outputs, outputs, strict=True)
        }

    def _spoil(self, groups: list[Group], is_bad: Array, rows_each: int, outputs: list[Array]) -> None:
        """Give NaN outputs to sequences with non-finite inputs, since quantization would hide those values."""
        lengths = np.concatenate([group.spans[:, 1] for group in groups])
        sequences = np.arange(len(lengths))
        bad = np.isin(sequences, sequences.repeat(rows_each or lengths)[is_bad])
        for (_, each, _), array in zip(self._outputs, outputs, strict=True):
            array[bad.repeat(each or lengths)] = np.nan

    def _groups(self, values: Tensors) -> list[Group]:
        """Split the batch into groups. They are cached for single texts, where this takes a tenth of a short call."""
        tokens, kept = self._tokens, values[self._tokens.kept]
        is_lone = kept.shape == (1, kept.size) and kept.size <= _REMEMBERED_LENGTHS and not tokens.distinct
        key = (kept.tobytes(), values[tokens.real or tokens.kept].tobytes()) if is_lone else ()
        groups = self._lone_groups.get(key) or groups_of(tokens, values, _GROUP_TOKENS * self._threads)
        if is_lone and len(self._lone_groups) < _REMEMBERED_LENGTHS:
            self._lone_groups[key] = groups
        return groups

    def _workspace(self, groups: list[Group]) -> _Workspace:
        schedule, keys = self._schedule, max(group.most_keys for group in groups)
        rows = max(max(len(group.tokens), len(group.sequences) * schedule.most_rows_each) for group in groups)
        try:
            workspace = self._idle.pop()
            if workspace.rows >= rows and workspace.keys >= keys:
                return workspace
            rows, keys = max(rows, workspace.rows), max(keys, workspace.keys)
        except IndexError:
            pass
        rows, keys = memory.in_panels(rows), memory.in_panels(keys)
        # A tile may reach a few rows beyond the last, and a vector a few panels beyond the last column.
        spare_rows = MOST_TILE_ROWS + 2 * MOST_PANEL // min(schedule.band_width, schedule.group_width) + 1
        matrix = memory.zeros((rows + spare_rows, schedule.group_width), np.float32)
        floats = [(_BAND_ROWS + spare_rows) * schedule.band_width, *(scratch_floats(h, keys) for h in schedule.heads)]
        bands = memory.zeros((self._threads, memory.in_panels(max(floats))), np.float32)
        return _Workspace(matrix, bands, rows, keys, (memory.address(matrix), memory.address(bands)))

    def _run(self, group: Group, values: Tensors, workspace: _Workspace) -> None:
        job = type(self._blank).from_buffer_copy(self._blank)
        held: list[object] = []  # keeps alive what the job points to
        is_small = self._schedule.fused.weight_bytes < _FEW_WEIGHTS and len(group.tokens) <= _BAND_ROWS
        job[Job.GROUP], job[Job.BAND] = workspace.addresses
        job[Job.BAND_BYTES], job[Job.PARTS] = workspace.bands.strides[0], 1 if is_small else self._threads
        job[Job.TOKENS], job[Job.SEQUENCES] = len(group.tokens), len(group.sequences)
        job[Job.SPANS], job[Job.KEY_ROWS], job[Job.POSITIONS] = group.addresses
        for what, word in self._schedule.given.items():
            if isinstance(what, p.Pick):
                rows = group.picked(what, values)
                held.append(picked := (ctypes.c_int64 * len(rows))(*rows))
                job[word] = ctypes.addressof(picked)
            else:
                held.append(bias := group.bias(values[what.name], what.rows_each))
                job[word], job[word + 1] = memory.address(bias), values[what.name].shape[1]
        team(self._instructions).run(job)


def _as_rows(array: Array, port: p.Input, batch: int, tokens: int) -> Array:
    if port.is_shared:
        array = np.broadcast_to(array, (batch, *array.shape[1:]))
    if port.is_batch_second:
        array = array.reshape(-1, batch, port.width).swapaxes(0, 1)
    return array.reshape(batch * port.rows_each or tokens, port.width)


def _shaped(rows: Array, port: p.Output, batch: int) -> Array:
    if port.is_batch_second:
        rows = np.ascontiguousarray(rows.reshape(batch, -1, rows.shape[1]).swapaxes(0, 1))
    return rows.reshape([own if isinstance(own, int) else batch if own == p.BATCH else -1 for own in port.shape])
