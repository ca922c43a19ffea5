"""Export a model of natural language inference as a zero-shot classifier of texts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import task_head
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.pipelines import around_pipeline
from onnxpress.export.libraries.raw_inputs import library_tokenizer
from onnxpress.export.preprocessors import text_preprocessor
from onnxpress.export.source import Library
from onnxpress.results import Label, Prediction
from onnxpress.runtime.processors.candidates import default_candidates
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks.zero_shot_classification import TEMPLATE, entailment_class

_FURTHER_CALLS = {
    "labels of its own, each scored alone": Call(labels=("a", "b"), hypothesis_template="{}?", multi_label=True)
}


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    options = checkpoint.options
    candidates = default_candidates(task.kind, options.labels)
    if entailment_class(list((checkpoint.config.get("id2label") or {}).values())) is None:
        raise OnnxpressError(
            f"{options.model} has no class called entailment, so it cannot score a label. Use a model that was trained "
            "for natural language inference, with its classes named in id2label of config.json."
        )
    loaded = load_model(checkpoint, task)
    files = text_preprocessor(checkpoint, loaded.model, task)
    files = dataclasses.replace(files, answers=AnswerSettings(candidates=candidates))
    network = loaded.network(task_head(loaded.model, task.outputs), files.inputs)
    names = loaded.model.config.id2label
    return Parts(loaded, network, files, _library, [names[at] for at in sorted(names)])


def _library(loaded: Loaded, processor: Processor) -> Library:
    names = loaded.model.config.id2label
    loaded.model.config.label2id = {name: at for at, name in names.items()}  # the pipeline reads only label2id

    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        keywords = {"hypothesis_template": call.hypothesis_template or TEMPLATE, "multi_label": call.multi_label}
        for sample in samples:
            found = pipeline(sample.text, candidate_labels=list(call.labels or processor.labels), **keywords)
            yield Prediction(labels=tuple(map(Label, found["labels"], found["scores"])))

    library = around_pipeline(loaded, loaded.task.name, ask, tokenizer=library_tokenizer(loaded))
    return dataclasses.replace(library, further_calls=_FURTHER_CALLS, takes_pairs=False)
