"""A language model as a ranker: it reads a prompt, and its score is the logit of an answer such as "yes"."""

from __future__ import annotations

import dataclasses

import torch

from onnxpress.sources.checkpoints.heads import TokenScorer
from onnxpress.sources.checkpoints.loading import load_model
from onnxpress.sources.checkpoints.pretrained import as_source, text_inputs
from onnxpress.sources.checkpoints.prompts import find_scoring
from onnxpress.sources.hub import Checkpoint
from onnxpress.sources.preprocessors import load_tokenizer, text_preprocessor
from onnxpress.sources.source import Source
from onnxpress.sources.tracing.runner import TorchRunner
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.task import Task


def open_reranker(checkpoint: Checkpoint, task: Task) -> Source:
    scoring = find_scoring(checkpoint.request, load_tokenizer(checkpoint))
    loaded = load_model(checkpoint, task, "AutoModelForCausalLM")
    plain = text_preprocessor(checkpoint, loaded.model, task)
    assert isinstance(plain.encoder, TextEncoder)
    settings = dataclasses.replace(
        plain.encoder.settings,
        prompt=scoring.prompt,
        score_tokens=scoring.tokens,
        score_temperature=scoring.temperature,
    )
    preprocessor = dataclasses.replace(plain, encoder=TextEncoder(plain.encoder.tokenizer.to_str(), settings))

    projection, ids = loaded.model.get_output_embeddings(), torch.tensor(scoring.token_ids)
    with torch.no_grad(), loaded.reading():
        rows = torch.nn.functional.embedding(ids, projection.weight)
    scorer = TokenScorer(loaded.model, rows, None if projection.bias is None else projection.bias.detach()[ids])
    return as_source(loaded, TorchRunner(scorer, text_inputs(loaded.model), task.outputs), preprocessor, scoring.notes)
