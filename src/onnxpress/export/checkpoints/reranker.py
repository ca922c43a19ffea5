"""Export a language model as a ranker: it reads a prompt, and its score is the logit of an answer such as "yes"."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import TokenScorer
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.checkpoints.prompts import find_scoring
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import load_tokenizer, text_preprocessor
from onnxpress.runtime.processors.processor import Task


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    scoring = find_scoring(checkpoint.options, load_tokenizer(checkpoint))
    loaded = load_model(checkpoint, task, "AutoModelForCausalLM")
    files = text_preprocessor(checkpoint, loaded.model, task)
    assert files.text is not None
    text = dataclasses.replace(
        files.text, prompt=scoring.prompt, score_tokens=scoring.tokens, score_temperature=scoring.temperature
    )
    network = loaded.network(token_scorer(loaded, scoring.token_ids), files.inputs)
    files = files.with_text(text).noting(*scoring.notes)
    return Parts(loaded, network, files, lambda saved, processor: "no library scores by this prompt")


def token_scorer(loaded: Loaded, token_ids: Sequence[int]) -> TokenScorer:
    projection, ids = loaded.model.get_output_embeddings(), torch.tensor(token_ids)
    with torch.no_grad(), loaded.reading():
        rows = torch.nn.functional.embedding(ids, projection.weight)
    return TokenScorer(loaded.model, rows, None if projection.bias is None else projection.bias.detach()[ids])
