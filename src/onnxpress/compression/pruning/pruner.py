"""Rank a graph's heads and neurons once, and then make pruned copies of it at any size."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch

from onnxpress.compression.pruning.blocks import Block, find_blocks
from onnxpress.compression.pruning.cutting import cut
from onnxpress.compression.pruning.interpreter import after, needed_from_outside, unknown_operators
from onnxpress.compression.pruning.ranking import Option, Size, rank
from onnxpress.compression.pruning.refitting import refit
from onnxpress.compression.pruning.sensitivity import Given, observe
from onnxpress.compression.workbench import Workbench
from onnxpress.errors import OnnxpressError
from onnxpress.graph.edit import weight_of
from onnxpress.progress import Progress
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Tensors

# Samples are read until either limit is reached. Every block's output is kept for each token, in bfloat16.
_MOST_TOKENS, _MOST_BYTES = 64_000, 3 << 29
_BATCH_TOKENS = 512
_PRICES = np.logspace(-30, 10, 4001)  # Lagrange multipliers: the error that one multiply-add saved is worth


def why_not_prunable(graph: ir.Model) -> str | None:
    if not (blocks := find_blocks(graph)):
        return "it has no attention or feed-forward block with weights of its own"
    unknown = unknown_operators(_inside(graph, blocks))
    return f"gradients cannot be taken through {', '.join(unknown)}" if unknown else None


class Pruner:
    def __init__(
        self,
        graph: ir.Model,
        bench: Workbench,
        processor: Processor,
        samples: Sequence[Sample],
        narrows: bool,
        progress: Progress,
    ) -> None:
        """Rank the heads and neurons on `samples`. `narrows` allows value heads that are narrower than the keys."""
        self.graph, self.blocks, self._progress = graph, find_blocks(graph), progress
        self._batches, self.rows = _batches(graph, self.blocks, bench, processor, samples, progress)
        answers, are_classes = _answers(graph, processor)
        self._seen = observe(self.blocks, answers, are_classes, self._batches, progress)
        self.length = self._seen[0].tokens / self.rows  # tokens in the average sample
        self._rankings = []
        for number, (block, seen) in enumerate(zip(self.blocks, self._seen, strict=True)):
            progress("Ranking heads and neurons", number / len(self.blocks))
            with _needing_varied_rows():
                self._rankings.append(rank(block, seen, self.rows, narrows))

    @property
    def options(self) -> list[list[Option]]:
        """The sizes that each block can be cut to, with the unpruned size first."""
        return [ranking.options for ranking in self._rankings]

    def frontier(self, attention_price: float) -> list[tuple[Option, ...]]:
        """Return the Pareto frontier of error against time, largest first. Each point has an option per block.

        A multiply-add in attention takes `attention_price` times as long as one in a feed-forward block.
        """
        picks = []
        for block, options in zip(self.blocks, self.options, strict=True):
            errors, work = np.array([(option.error, option.work) for option in options]).T
            prices = _PRICES[:, None] * (attention_price if block.attention else 1)
            picks.append([options[index] for index in (errors + prices * work).argmin(1)])
        return list(dict.fromkeys([tuple(options[0] for options in self.options), *zip(*picks, strict=True)]))

    def share(self, chosen: Sequence[Option]) -> float:
        """Return the share of the blocks' multiply-adds that `chosen` keeps."""
        return sum(option.work for option in chosen) / sum(options[0].work for options in self.options)

    def nearest(self, frontier: Sequence[tuple[Option, ...]], share: float) -> tuple[Option, ...]:
        return frontier[bisect.bisect_left(frontier, -share, hi=len(frontier) - 1, key=lambda item: -self.share(item))]

    def unfitted(self, sizes: Sequence[Size]) -> ir.Model:
        """Return the graph cut to `sizes` without refitting. It is inaccurate, and good only for timing."""
        return cut(self.graph, self._rankings, sizes)[0]

    def pruned(self, sizes: Sequence[Size], stage: str) -> ir.Model:
        graph, cuts = cut(self.graph, self._rankings, sizes)
        with _needing_varied_rows():
            refit(cuts, self._seen, self._batches, stage, self._progress)
        return graph


@contextlib.contextmanager
def _needing_varied_rows() -> Iterator[None]:
    try:
        yield
    except torch.linalg.LinAlgError as error:
        raise OnnxpressError(
            "--prune cannot fit the model to these rows: they are so alike that a layer's covariance is singular. "
            "Give more varied ones."
        ) from error


def _inside(graph: ir.Model, blocks: Sequence[Block]) -> list[ir.Node]:
    return after(graph, (linear.node for block in blocks for linear in block.input_projections))


def _answers(graph: ir.Model, processor: Processor) -> tuple[list[ir.Value], bool]:
    """Return the outputs that the task reads, and whether their last axis holds class logits."""
    task = processor.task
    floats = [value for value in graph.graph.outputs if value.dtype == ir.DataType.FLOAT]
    read = [value for value in floats if value.name in task.outputs] or floats
    pooled = [value for value in read if value.name not in task.token_outputs]
    has_classes = processor.metric.classes is not None and not processor.is_multi_label
    return pooled or read, has_classes


def _batches(
    graph: ir.Model,
    blocks: Sequence[Block],
    bench: Workbench,
    processor: Processor,
    samples: Sequence[Sample],
    progress: Progress,
) -> tuple[list[Given], int]:
    """Return the blocks' inputs in batches of samples of equal length, and the number of samples used."""
    names = [value.name or "" for value in needed_from_outside(_inside(graph, blocks))]
    token_bytes = sum(2 * weight_of(block.output_projection.weight).width for block in blocks)
    most = min(_MOST_TOKENS, _MOST_BYTES // token_bytes)
    order = np.random.default_rng(0).permutation(len(samples))  # the data may be sorted by its labels
    feeds, again = itertools.tee(next(processor.batches([samples[index]])).feed for index in order)
    first = blocks[0].input_projections[0]
    alike: dict[object, list[tuple[Tensors, int]]] = {}
    # The first block's input is cheap to compute, and tells how many tokens any kind of input makes.
    width, tokens, rows = weight_of(first.weight).height, 0, 0
    for feed, (entering,) in zip(feeds, bench.watch(graph, [first.input.name or ""], again), strict=True):
        progress("Reading the rows to prune by", max(tokens / most, rows / len(samples)))
        alike.setdefault(tuple(array.shape for array in feed.values()), []).append((feed, entering.size // width))
        tokens, rows = tokens + entering.size // width, rows + 1
        if tokens >= most:
            break
    batch_axes = {value.shape and str(value.shape[0]) for value in graph.graph.inputs}
    joins = processor.task.kind is not Kind.FEED and len(batch_axes) == 1
    joined = [feed for own in alike.values() for feed in _joined(own, _BATCH_TOKENS if joins else 0)]
    watched = (zip(names, values, strict=True) for values in bench.watch(graph, names, joined))
    return [{name: torch.from_numpy(np.array(x)) for name, x in batch} for batch in watched], rows


def _joined(rows: Sequence[tuple[Tensors, int]], tokens: int) -> Iterator[Tensors]:
    size = max(tokens // max(rows[0][1], 1), 1)
    for start in range(0, len(rows), size):
        feeds = [feed for feed, _ in rows[start : start + size]]
        yield feeds[0] if size == 1 else {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
