"""Calibrate a convolutional network for static int8: equalize its channels, find its ranges, and round its kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.compression.calibration import Calibrated, widest_with_covariance
from onnxpress.compression.cross_layer_equalization import equalize_channels
from onnxpress.compression.gptq import round_weights
from onnxpress.compression.ranges import Extremes, RangeFinder, watch_qdq_region, what_matters
from onnxpress.compression.statistics import Accumulator, Statistics
from onnxpress.compression.workbench import Workbench
from onnxpress.graph.edit import attribute, operand
from onnxpress.graph.layers import Convolution, convolution_at
from onnxpress.progress import Progress
from onnxpress.quantization.plan import Choice, Range, plain_plan
from onnxpress.quantization.qdq import STATIC, kernel_format, kernel_matrix
from onnxpress.quantization.qdq_region import QdqStep, find_qdq_region
from onnxpress.quantization.schemes import quantizes_activations
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import VIEWS, Site, find_weights
from onnxpress.runtime.tensors import Array, Tensors

_MOSTLY = 2 / 3  # the share of all multiply-adds that convolutions must exceed
_MEASURED_PATCHES = 128

Feeds = Callable[[str], Iterable[Tensors]]  # takes a progress stage's name, and starts a new pass over the samples

_PATCHES = 256  # taken from each sample; neighbouring patches are much alike

_NO_WORK = ("Gather", "EmbedLayerNormalization", *VIEWS)


def static_candidates(graph: ir.Model, settings: Settings) -> list[Convolution]:
    if not quantizes_activations(settings) or settings.target.on_gpu:
        return []
    weights = [weight for weight in find_weights(graph) if not weight.fragility]
    wanted = {weight.name for weight in weights if not settings.filter.objection(weight.names)}
    return [found for node in graph.graph if (found := convolution_at(node)) and found.name in wanted]


def is_mostly_convolutions(graph: ir.Model, settings: Settings, bench: Workbench, feed: Tensors) -> bool:
    """Return whether convolutions do most of the work. If not, static int8 gains too little speed for its error."""
    nodes = {node for node in graph.graph if convolution_at(node)}
    return bool(nodes and static_candidates(graph, settings)) and share_of_work(graph, nodes, bench, feed) > _MOSTLY


def calibrate_convolutions(
    base: Calibrated, settings: Settings, bench: Workbench, feeds: Feeds, progress: Progress
) -> Calibrated | None:
    """Return `base` with its convolutions in static int8, or None if an activation is empty or not finite."""
    graph = base.graph.clone()
    convolutions = static_candidates(graph, settings)
    nodes = {convolution.node for convolution in convolutions}
    extremes = _extremes(graph, find_qdq_region(graph, nodes), bench, feeds("Measuring channels"))
    if extremes is None:
        return None
    extremes = equalize_channels(graph, convolutions, extremes)

    steps, random = find_qdq_region(graph, nodes), np.random.default_rng(0)
    ends = {step.node: step.outputs[0].name or "" for step in steps}
    ceilings = {step.outputs[0].name: step.ceiling for step in steps}
    finders = {name: RangeFinder(item, ceilings.get(name, math.inf)) for name, item in extremes.items()}
    widest = widest_with_covariance([item.kernel.width for item in convolutions if item.groups == 1])
    inputs = [
        Accumulator(item.kernel.width, with_covariance=True, own_scales=False)
        if item.groups == 1 and item.kernel.width <= widest
        else Accumulator(
            item.kernel.width * item.groups, with_covariance=False, rows=_MEASURED_PATCHES, own_scales=False
        )
        for item in convolutions
    ]
    for seen in watch_qdq_region(graph, steps, bench, feeds("Measuring ranges")):
        for name, values in what_matters(steps, seen).items():
            if name in finders:
                finders[name].add(values)
        for item, accumulator in zip(convolutions, inputs, strict=True):
            accumulator.add(sample_patches(item, seen[item.input.name or ""], seen[ends[item.node]].shape[2:], random))

    ranges = {name: finder.result() for name, finder in finders.items()}
    plan, layer_db = plain_plan(find_weights(graph), settings) | base.plan, dict(base.layer_db)
    for index, item in enumerate(convolutions):
        progress("Rounding convolutions", index / len(convolutions))
        patches = inputs.pop(0).result()
        assert patches is not None
        plan[item.name], layer_db[item.name] = _round(item, patches, ranges)
    notes: tuple[str, ...] = ()
    if too_wide := [item.name for item in convolutions if item.groups == 1 and item.kernel.width > widest]:
        notes += (f"Kernels too wide for GPTQ: {len(too_wide)}, such as {too_wide[0]}.",)
    return dataclasses.replace(base, graph=graph, plan=plan, layer_db=layer_db, notes=notes)


def _extremes(
    graph: ir.Model, steps: Sequence[QdqStep], bench: Workbench, feeds: Iterable[Tensors]
) -> dict[str, Extremes] | None:
    found: dict[str, Extremes] = {}
    names: set[str] = set()
    for sample, seen in enumerate(watch_qdq_region(graph, steps, bench, feeds)):
        names.update(seen)
        for name, values in what_matters(steps, seen).items():
            found[name] = Extremes.of(values, sample, found.get(name))
    is_finite = all(np.isfinite(item.high - item.low).all() for item in found.values())
    return found if is_finite and names == set(found) else None


def _round(convolution: Convolution, patches: Statistics, ranges: dict[str, Range]) -> tuple[Choice, float]:
    """Quantize one kernel. Return its entry for the plan, and the SQNR of the convolution's own output."""
    weights, groups = kernel_matrix(convolution), convolution.groups
    # A grouped convolution gets round-to-nearest in place of GPTQ.
    seen = patches if groups == 1 else dataclasses.replace(patches, variance=np.ones(len(weights), np.float32))
    rounded, restored = round_weights(weights, kernel_format(convolution), seen, convolution.name)

    def times(rows: Array, matrix: Array) -> Array:
        by_group = rows.reshape(len(rows), -1, groups, convolution.kernel.dims[1]).transpose(2, 0, 1, 3)
        parts = by_group.reshape(groups, len(rows), -1) @ matrix.reshape(len(matrix), groups, -1).swapaxes(0, 1)
        outputs: Array = parts.swapaxes(0, 1).reshape(len(rows), -1)
        return outputs

    shift = times(patches.mean[None], weights - restored)[0]
    rows, given = patches.rows[:_MEASURED_PATCHES], ranges[convolution.input.name or ""]
    coded = np.clip(np.rint(rows / given.scale), -given.zero_point, 255 - given.zero_point) * given.scale
    exact = times(rows, weights)
    signal, noise = (
        float(np.square(x).sum()) + 1e-30 for x in (exact - exact.mean(0), times(coded, restored) + shift - exact)
    )
    return Choice(STATIC, rounded=rounded, bias_shift=shift, ranges=ranges), 10 * math.log10(signal / noise)


def sample_patches(convolution: Convolution, x: Array, lengths: tuple[int, ...], random: np.random.Generator) -> Array:
    """Return a random subset of the input patches that the kernel multiplies (im2col): [patches, taps * channels].

    `lengths` is the output's spatial shape.
    """
    node, taps, ones = convolution.node, np.array(convolution.kernel.dims[2:]), [1] * len(lengths)
    strides, dilations = (np.array(attribute(node, name, ones)) for name in ("strides", "dilations"))
    sizes, mode = np.array(x.shape[2:]), attribute(node, "auto_pad", "")
    before = np.array(attribute(node, "pads", [0] * len(taps))[: len(taps)])
    if mode.startswith("SAME"):
        lacking = np.maximum((np.array(lengths) - 1) * strides + (taps - 1) * dilations + 1 - sizes, 0)
        before = (lacking + (mode == "SAME_LOWER")) // 2

    count = len(x) * math.prod(lengths)
    rows, *places = np.unravel_index(random.choice(count, min(count, _PATCHES), replace=False), (len(x), *lengths))
    offsets = np.indices(tuple(taps)).reshape(len(taps), -1).T * dilations
    where = (np.stack(places, axis=1) * strides - before)[:, None] + offsets  # [patches, taps, axes]
    inside = ((where >= 0) & (where < sizes)).all(2)
    patches: Array = np.moveaxis(x, 1, -1)[(rows[:, None], *np.moveaxis(np.clip(where, 0, sizes - 1), 2, 0))]
    patches[~inside] = 0
    return patches.reshape(len(rows), -1)


def share_of_work(graph: ir.Model, nodes: Collection[ir.Node], bench: Workbench, feed: Tensors) -> float:
    """Return the share of all weight multiply-adds that `nodes` do. It runs `feed`, since shapes may be dynamic."""
    sites = [
        (site, weight.tensor.size)
        for weight in find_weights(graph)
        for site in weight.sites
        if site.node.graph is graph.graph and site.node.op_type not in _NO_WORK and site.dtype == ir.DataType.FLOAT
    ]
    places = [_positions(site) for site, _ in sites]
    arrays = next(bench.watch(graph, [value.name or "" for value, _ in places], [feed]))
    total = theirs = 0
    for (site, size), (_, axis), array in zip(sites, places, arrays, strict=True):
        work = size * array.size // max(array.shape[axis], 1) if array.ndim > 1 else size
        total, theirs = total + work, theirs + work * (site.node in nodes)
    return theirs / max(total, 1)


def _positions(site: Site) -> tuple[ir.Value, int]:
    """Return a value and its channel axis. The value's other axes count how often the node applies the whole weight."""
    if site.node.op_type in ("Conv", "FusedConv"):
        return site.node.outputs[0], 1
    if site.node.op_type == "ConvTranspose":
        return operand(site.node, 0), 1
    return (operand(site.node, 0), -1) if site.index else (site.node.outputs[0], -2)
