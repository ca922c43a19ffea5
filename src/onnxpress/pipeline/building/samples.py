"""Prepare a build's samples: draw them, split them, and add any candidate labels or generated continuations."""

from __future__ import annotations

import dataclasses
from operator import methodcaller
from typing import Any

from onnxpress.data.reading import Data
from onnxpress.evaluation.retrieval import why_no_search
from onnxpress.evaluation.sampling import (
    AMOUNTS,
    CONTINUED_TOKENS,
    Split,
    choose_samples,
    split_for_pruning,
    split_samples,
    with_continuations,
)
from onnxpress.export.source import Source
from onnxpress.pipeline.building.options import BuildOptions
from onnxpress.progress import Progress
from onnxpress.runtime.generation.decoder import COMPARED_POSITIONS
from onnxpress.runtime.processors.candidates import MAX_CANDIDATES, CandidatesProcessor, candidates_in
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample, SampleSet

_STREAMED_TOKENS = COMPARED_POSITIONS  # a streamed original reads all its weights for each generated token
_MARKED = "{} of the {} test samples have letters whose tokens were trimmed. What they lose counts against each file."


def prepare_samples(
    options: BuildOptions, source: Source, data: Data | None, is_tuned: bool, progress: Progress
) -> tuple[Source, Split]:
    limit = options.samples
    if options.prune:
        limit = AMOUNTS[source.processor.task.kind].to_prune if limit is None else limit
        source = source.with_processor(Processor.for_pruning)
    chosen = choose_samples(source.processor, source.inputs, data, options.column, limit)
    saved = source.processor
    if isinstance(saved, CandidatesProcessor) and options.labels is None:
        source = _with_candidates_from_data(source, chosen)
    if options.prune:
        split = split_for_pruning(source.processor, source.inputs, chosen)
    else:
        split = split_samples(source.processor, source.inputs, chosen)
    why_not = why_no_search(chosen.corpus, options.min_overlap is not None)
    marked = sum(map(source.processor.has_other_alphabet, split.test)) if source.untrimmed else 0
    notes = (*split.notes, why_not, _MARKED.format(marked, len(split.test)) if marked else "")
    split = dataclasses.replace(split, corpus=None if why_not else chosen.corpus, notes=notes)
    if source.processor is not saved:  # the bundle stores the reference answers, so they use its own labels
        references = [dataclasses.replace(sample, candidates=saved.labels) for sample in split.references]
        split = dataclasses.replace(split, references=references)
    if saved.generates and not options.no_verify:
        progress("Generating with the original", None)
        split = _with_continuations(source, split, is_tuned)
    return source, split


def _with_candidates_from_data(source: Source, chosen: SampleSet) -> Source:
    """Use the data's labels as a zero-shot model's candidates in tests. They are private, so the bundle omits them."""
    if not (labels := candidates_in(chosen.samples)):
        is_labelled = any(sample.label and sample.text_pair is None for sample in chosen.samples)
        why = f", since the data's labels are not 2 to {MAX_CANDIDATES:,} names" if is_labelled else ""
        note = f"The candidate labels are built-in ones{why}. Choose others with --labels, here or in `run`."
        return dataclasses.replace(source, notes=(*source.notes, note))
    note = (
        f"It was tested on the {len(labels)} labels in the samples, which the bundle does not keep: its own candidates "
        "are built-in ones. Name yours with --labels, here or in `run`."
    )
    return dataclasses.replace(source.with_processor(methodcaller("with_labels", labels)), notes=(*source.notes, note))


def _with_continuations(source: Source, split: Split, is_tuned: bool) -> Split:
    """Generate each sample's continuation once, even if the sample is in several splits."""
    names = ("calibration", "validation", "out_of_domain", "test", "references")
    parts: dict[str, list[Sample]] = {
        name: getattr(split, name) if is_tuned or name in names[-2:] else [] for name in names
    }
    samples = list({sample.id: sample for part in parts.values() for sample in part}.values())
    longer = with_continuations(
        source.processor, source.run, samples, CONTINUED_TOKENS if is_tuned else _STREAMED_TOKENS
    )
    by_id = {sample.id: sample for sample in longer}
    changes: dict[str, Any] = {name: [by_id[sample.id] for sample in part] for name, part in parts.items()}
    return dataclasses.replace(split, **changes)
