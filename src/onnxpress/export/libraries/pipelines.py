"""Answers from Transformers' pipelines, around the model that Transformers loaded."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.call import Call
from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.export.libraries.preprocessing import image_library, with_image_processor
from onnxpress.export.libraries.raw_inputs import library_image, library_tokenizer, stated_length
from onnxpress.export.preprocessors import load_processor
from onnxpress.export.source import Library
from onnxpress.results import Label, Prediction, Span
from onnxpress.runtime.media.audio import open_audio
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.truncation import window_overlap
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks.scoring import TOP_LABELS
from onnxpress.runtime.tensors import Runner

NAME = "Transformers' pipeline"
Rows = Sequence[Mapping[str, Any]]
Ask = Callable[[Any, Sequence[Sample], Call], Iterable[Prediction]]  # its first argument is the pipeline


def pipeline_library(loaded: Loaded, processor: Processor) -> Library | str:
    return _LIBRARIES[processor.task.name](loaded, processor)


def around_pipeline(loaded: Loaded, task: str, ask: Ask, **parts: object) -> Library:
    pipeline = transformers.pipeline(task, model=loaded.model, device="cpu", **parts)

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        with loaded.reading():
            return list(ask(pipeline, samples, call))

    return Library(NAME, answer, max_length=stated_length(getattr(parts.get("tokenizer"), "model_max_length", None)))


def _around_image_pipeline(loaded: Loaded, processor: Processor, ask: Ask, **parts: object) -> Library | str:
    def library(images: Any) -> Library:
        return around_pipeline(loaded, loaded.task.name, ask, image_processor=images, **parts)

    return with_image_processor(loaded.checkpoint, processor, library)


def _names(loaded: Loaded, processor: Processor) -> dict[str, str]:
    """The bundle's name for each of the model's classes, which --labels may have changed."""
    own = loaded.model.config.id2label
    renames = loaded.checkpoint.options.labels is not None
    return {str(own[index]): processor.labels[index] if renames else str(own[index]) for index in own}


def _classified(rows: Rows, names: Mapping[str, str], processor: Processor) -> Prediction:
    best = sorted(rows, key=lambda row: -row["score"])[: None if processor.is_regression else TOP_LABELS]
    return Prediction(labels=tuple(Label(names[str(row["label"])], row["score"]) for row in best))


def _texts(samples: Sequence[Sample]) -> list[Any]:
    return [s.text if s.text_pair is None else {"text": s.text, "text_pair": s.text_pair} for s in samples]


def _text_classification(loaded: Loaded, processor: Processor) -> Library:
    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        found = pipeline(_texts(samples), top_k=None, truncation=True, batch_size=call.batch_size)
        return (_classified(rows, _names(loaded, processor), processor) for rows in found)

    return around_pipeline(loaded, "text-classification", ask, tokenizer=library_tokenizer(loaded))


def _text_ranking(loaded: Loaded, processor: Processor) -> Library:
    """Rank with the classification pipeline, where CrossEncoder would differ, as with several outputs."""

    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        function = "sigmoid" if processor.settings.activation == "sigmoid" else "none"
        names = loaded.model.config.id2label
        for rows in pipeline(_texts(samples), top_k=None, truncation=True, function_to_apply=function):
            scores = {row["label"]: row["score"] for row in rows}
            yield Prediction(score=scores[names[len(names) - 1]] - (scores[names[0]] if len(names) > 1 else 0))

    return around_pipeline(loaded, "text-classification", ask, tokenizer=library_tokenizer(loaded))


def _fill_mask(loaded: Loaded, processor: Processor) -> Library:
    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        found = pipeline(_texts(samples), tokenizer_kwargs={"truncation": True}, batch_size=call.batch_size)
        for rows in [found] if len(samples) == 1 else found:
            yield Prediction(labels=tuple(Label(row["token_str"].strip(), row["score"]) for row in rows))

    return around_pipeline(loaded, "fill-mask", ask, tokenizer=library_tokenizer(loaded))


def _token_classification(loaded: Loaded, processor: Processor) -> Library | str:
    names, tokenizer = _names(loaded, processor), library_tokenizer(loaded)
    if any(re.match("[ESLU]-", name) for name in names.values()):
        return "Transformers' pipeline joins only B- and I- tags into entities"
    overlap = window_overlap(tokenizer.model_max_length)
    kinds = {name.split("-", 1)[-1]: re.sub("^[BI]-", "", name) for name in names.values()}  # the pipeline cuts at "-"

    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        pipeline.aggregate_overlapping_entities = list  # keep every window's entities; overlaps are not compared
        config = loaded.model.config
        own, config.id2label = config.id2label, {index: names[str(name)] for index, name in config.id2label.items()}
        try:
            found = pipeline(_texts(samples), aggregation_strategy="first", stride=overlap, batch_size=call.batch_size)
        finally:
            config.id2label = own
        for sample, rows in zip(samples, found, strict=True):
            yield Prediction(spans=tuple(_entity(sample.text or "", row, kinds) for row in rows))

    def outside_overlaps(sample: Sample, prediction: Prediction) -> Prediction:
        """Drop the entities where windows overlap, since the pipeline's merging there wrongly drops adjacent ones."""
        text, keywords = sample.text or "", {"return_overflowing_tokens": True, "return_offsets_mapping": True}
        rows = tokenizer(text, truncation=True, stride=overlap, **keywords)["offset_mapping"]
        extents = [(min(start for start, end in row if end), max(end for _, end in row)) for row in rows]
        shared = [(text.rfind(" ", 0, after[0]) - 1, before[1] + 1) for before, after in itertools.pairwise(extents)]
        kept = (s for s in prediction.spans or () if all(s.end < start or s.start > end for start, end in shared))
        return Prediction(spans=tuple(kept))

    library = around_pipeline(loaded, "token-classification", ask, tokenizer=tokenizer)
    return dataclasses.replace(library, suited=_spaced, comparable=outside_overlaps)


def _spaced(sample: Sample) -> Sample:
    """Reduce the text to spaced ASCII words, since the pipeline misjudges word ends at accents and punctuation."""
    return dataclasses.replace(sample, text=" ".join(re.findall(r"[A-Za-z]+|[0-9.,?]", sample.text or "")) or "a")


def _entity(text: str, row: Mapping[str, Any], kinds: Mapping[str, str]) -> Span:
    words = text[row["start"] : row["end"]].lstrip()
    start, words = row["end"] - len(words), words.rstrip()
    return Span(words, start, start + len(words), float(row["score"]), kinds[row["entity_group"]])


def _question_answering(loaded: Loaded, processor: Processor) -> Library:
    """Decode spans as Transformers 4's pipeline did, since version 5 has none. The first token means "no answer"."""
    tokenizer = library_tokenizer(loaded)

    def best(sample: Sample) -> Prediction:
        tokens, context = tokenizer(sample.text, sample.text_pair, return_tensors="pt"), sample.text_pair or ""
        with torch.no_grad(), loaded.reading():
            results = loaded.model(**tokens)
        places = [place for place, part in enumerate(tokens.sequence_ids()) if part == 1]
        starts, ends = (results[f"{end}_logits"][0, [0, *places]].softmax(0)[1:].tolist() for end in ("start", "end"))
        spans = ((first, last) for first in range(len(places)) for last in range(first, min(first + 30, len(places))))
        first, last = max(spans, key=lambda span: starts[span[0]] * ends[span[1]])
        start, end = tokens.token_to_chars(places[first]).start, tokens.token_to_chars(places[last]).end
        return Prediction(spans=(Span(context[start:end], start, end, starts[first] * ends[last]),))

    name = "Transformers' tokenizer and model (it has no pipeline for this)"
    return Library(
        name,
        lambda samples, *_: list(map(best, samples)),
        reads_long=False,
        max_length=stated_length(tokenizer.model_max_length),
    )


def pooled_library(loaded: Loaded, mode: str) -> Library:
    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        options = loaded.checkpoint.options
        prompt = (options.prompts or {}).get(call.prompt_name or options.prompt_name or "", "")
        for sample in samples:
            tokens = np.array(pipeline(prompt + (sample.text or ""), truncation=True)[0])
            yield Prediction(vector=tuple({"cls": tokens[0], "last": tokens[-1], "mean": tokens.mean(0)}[mode]))

    return around_pipeline(loaded, "feature-extraction", ask, tokenizer=library_tokenizer(loaded))


def _image_classification(loaded: Loaded, processor: Processor) -> Library | str:
    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        found = pipeline([library_image(sample) for sample in samples], top_k=len(processor.labels))
        return (_classified(rows, _names(loaded, processor), processor) for rows in found)

    return _around_image_pipeline(loaded, processor, ask)


def zero_shot_library(loaded: Loaded, processor: Processor, tokenizer: Any) -> Library | str:
    positions = loaded.model.config.get_text_config().max_position_embeddings
    # The pipeline would pad SigLIP's texts to 64 tokens, whatever the model.
    lengths = {"max_length": min(tokenizer.model_max_length, positions)}

    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        names = {label: label for label in processor.labels}
        for sample in samples:
            rows = pipeline(library_image(sample), candidate_labels=list(names), tokenizer_kwargs=lengths)
            yield _classified(rows, names, processor)

    return _around_image_pipeline(loaded, processor, ask, tokenizer=tokenizer)


def waveform(sample: Sample, extractor: Any) -> Any:
    """Return the sample's audio at the model's sampling rate, since a pipeline needs torchaudio to resample."""
    return open_audio(sample.audio or "").resampled(extractor.sampling_rate)


def _audio_classification(loaded: Loaded, processor: Processor) -> Library:
    extractor = load_processor(loaded.checkpoint, transformers.AutoFeatureExtractor, "feature extractor")
    # The softmax of a single logit would always be 1.
    function = {"function_to_apply": "sigmoid"} if len(processor.labels) == 1 and not processor.is_regression else {}

    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        found = (pipeline(waveform(sample, extractor), top_k=len(processor.labels), **function) for sample in samples)
        return (_classified(rows, _names(loaded, processor), processor) for rows in found)

    return around_pipeline(loaded, "audio-classification", ask, feature_extractor=extractor)


def _ctc(loaded: Loaded, processor: Processor) -> Library:
    extractor = load_processor(loaded.checkpoint, transformers.AutoFeatureExtractor, "feature extractor")
    tokenizer = load_processor(loaded.checkpoint, transformers.AutoTokenizer, "tokenizer")

    def ask(pipeline: Any, samples: Sequence[Sample], call: Call) -> Iterable[Prediction]:
        return (Prediction(text=" ".join(pipeline(waveform(s, extractor))["text"].split())) for s in samples)

    return around_pipeline(
        loaded, "automatic-speech-recognition", ask, feature_extractor=extractor, tokenizer=tokenizer
    )


_LIBRARIES: dict[str, Callable[[Loaded, Processor], Library | str]] = {
    "text-classification": _text_classification,
    "text-ranking": _text_ranking,
    "token-classification": _token_classification,
    "question-answering": _question_answering,
    "fill-mask": _fill_mask,
    "image-classification": _image_classification,
    "image-feature-extraction": lambda loaded, processor: image_library(loaded.checkpoint, processor),
    "audio-classification": _audio_classification,
    "automatic-speech-recognition": _ctc,
}
