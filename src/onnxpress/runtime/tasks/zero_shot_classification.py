"""Zero-shot text classification with a natural language inference (NLI) model.

Each label becomes a hypothesis, and the model says how far the text entails it (Yin et al. 2019).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Encoding

from onnxpress.answer_kinds import LABELS
from onnxpress.call import BATCH_SIZE, Call, Feature
from onnxpress.errors import OnnxpressError
from onnxpress.results import Label, Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.candidates import CandidatesProcessor, checked_candidates
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, Usage
from onnxpress.runtime.processors.text import PairProcessor
from onnxpress.runtime.processors.tokenization import valid_text
from onnxpress.runtime.sample import TEXTS_OR_PAIRS, Sample
from onnxpress.runtime.tasks.scoring import ACCURACY, SAME_LABEL, label_index, ranked_labels, sigmoid, softmax
from onnxpress.runtime.tensors import Array, Runner

TEMPLATE = "This example is {}."  # as the Transformers pipeline has it


class EntailmentProcessor(CandidatesProcessor, PairProcessor):
    """An answer holds each candidate's logits of contradiction and entailment. A pair of texts gets the NLI classes."""

    features = (Feature.CANDIDATES, Feature.HYPOTHESES, Feature.PAIRS)
    calibration_candidates = 2

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self.classes, self.labels = self.labels, tuple(self.settings.candidates)
        entailment = entailment_class(self.classes)
        if entailment is None:
            raise ValueError("config.json has no label for entailment")
        self.read_classes = [-1 if entailment == 0 else 0, entailment]

    def sample(self, item: object, call: Call) -> Sample:
        sample = super().sample(item, call)
        if sample.text_pair is not None:
            if call.labels is not None or call.hypothesis_template is not None or call.multi_label:
                raise OnnxpressError("A pair of texts is a premise and its hypothesis. Give labels with single texts.")
            return sample
        if call.hypothesis_template is not None and call.hypothesis_template.count("{}") != 1:
            raise OnnxpressError(f'--hypothesis-template needs one {{}} for the label, as in "{TEMPLATE}"')
        candidates = None if call.labels is None else checked_candidates(call.labels)
        return dataclasses.replace(sample, candidates=candidates, template=call.hypothesis_template)

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        answers = self.answers(run, samples, call.batch_size)
        return [self._prediction(dataclasses.replace(answer, independent=call.multi_label)) for answer in answers]

    def answers(self, run: Runner, samples: Sequence[Sample], batch_size: int = BATCH_SIZE) -> list[Answer]:
        pairs = [self.pairs(sample) for sample in samples]
        rows, logits = [pair for own in pairs for pair in own], dict[int, Array]()
        for batch in super().batches(rows, batch_size):
            logits |= zip(batch.indices, np.asarray(run(batch.feed)["logits"], np.float32), strict=True)
        in_order = (logits[index] for index in range(len(rows)))
        return [
            Answer(
                np.stack([next(in_order)[self.read_classes] for _ in own]) if _chooses(sample) else next(in_order),
                sample,
            )
            for sample, own in zip(samples, pairs, strict=True)
        ]

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """Batch one row for each (sample, candidate). A sample's rows may fall into several batches."""
        rows = [(owner, pair) for owner, sample in enumerate(samples) for pair in self.pairs(sample)]
        for batch in super().batches([pair for _, pair in rows], size):
            yield dataclasses.replace(batch, indices=[rows[index][0] for index in batch.indices])

    def pairs(self, sample: Sample) -> list[Sample]:
        if not _chooses(sample):
            return [sample]
        template = sample.template or TEMPLATE
        hypotheses = (template.replace("{}", label) for label in sample.candidates or self.labels)
        return [Sample(sample.text, hypothesis, template=template) for hypothesis in hypotheses]

    def tokenize(self, sample: Sample) -> Encoding:
        if sample.template is None:
            return super().tokenize(sample)
        return self.tokenizer.plain.encode_before(valid_text(sample.text or ""), valid_text(sample.text_pair or ""))

    def is_truncated(self, sample: Sample) -> bool:
        return any(self.tokenize(pair).overflowing for pair in self.pairs(sample))

    def token_count(self, sample: Sample) -> int:
        return sum(len(self.tokenize(pair)) for pair in self.pairs(sample))


def entailment_class(classes: Sequence[str]) -> int | None:
    return next((index for index, name in enumerate(classes) if name.lower().startswith("entail")), None)


def _chooses(sample: Sample) -> bool:
    """Whether the sample is one text to classify among candidates, and not a premise with its own hypothesis."""
    return sample.text_pair is None


def _predict(answer: Answer, processor: Processor) -> Prediction:
    assert isinstance(processor, EntailmentProcessor)
    if not _chooses(answer.sample):
        return Prediction(labels=ranked_labels(answer, processor.classes))
    names, (contradiction, entailment) = answer.sample.candidates or processor.labels, answer.values.T
    scores = sigmoid(entailment - contradiction) if answer.independent or len(names) == 1 else softmax(entailment)
    return Prediction(labels=tuple(Label(names[at], float(scores[at])) for at in np.argsort(-scores, kind="stable")))


def _choice(answer: Answer) -> int:
    return int((answer.values[:, 1] if _chooses(answer.sample) else answer.values).argmax())


def _same_choice(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    return sum(_choice(a) == _choice(b) for a, b in zip(expected, actual, strict=True)) / len(expected)


def _hits(answers: Sequence[Answer], processor: Processor) -> Array:
    assert isinstance(processor, EntailmentProcessor)
    processor.refuse_numbered_labels([answer.sample for answer in answers if _chooses(answer.sample)])
    named = {True: processor, False: processor.with_labels(processor.classes)}
    return np.array(
        [_choice(a) == label_index(a.sample.label or "", named[_chooses(a.sample)]) for a in answers], float
    )


_TEXT, _LABELS = '"The match went to penalties."', '["sport", "politics"]'

TASK = Task(
    name="zero-shot-classification",
    processor=EntailmentProcessor,
    columns=TEXTS_OR_PAIRS,
    predict=_predict,
    answer=LABELS,
    # Near ties are common if no label fits.
    metric=Metric("label agreement", _same_choice, 0.95, SAME_LABEL, counts_samples=True),
    scorer=dataclasses.replace(ACCURACY, tally=_hits),
    has_labels=True,
    decisions=lambda processor: {"template": TEMPLATE, "read_classes": processor.read_classes},
    usage=Usage(f"[{_TEXT}], labels={_LABELS}", browser_arguments=f"{_TEXT}, {_LABELS}"),
)
