"""Export an embedder or a ranker of texts, as its sentence-transformers files describe it if it has any."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import SentenceModel, is_causal, task_head
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.checkpoints.pooling import sentence_head, steps_with_pooling, write_sentence_files
from onnxpress.export.checkpoints.reranker import token_scorer
from onnxpress.export.clues import architecture_of
from onnxpress.export.folder import ProcessorFiles
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.sentence_transformers import sentence_library
from onnxpress.export.preprocessors import load_tokenizer, text_preprocessor, with_chat_template
from onnxpress.export.sentence_folder import (
    CROSS_ENCODER,
    DENSE,
    SentenceFolder,
    ranker_activation,
    read_sentence_folder,
    with_sentence_settings,
)
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.tokenization import POOLING_MASK
from onnxpress.runtime.tasks import text_ranking

POOLING_INPUT = InputSpec(POOLING_MASK, np.dtype(np.int64), (BATCH, LENGTH))


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    options, embeds = checkpoint.options, task.pools
    sentence = read_sentence_folder(checkpoint.folder)
    if sentence and sentence.kind != (DENSE if embeds else CROSS_ENCODER):  # --task overrides how it was saved
        sentence = None
    loaded = load_model(checkpoint, task, _auto_class(checkpoint, sentence, embeds))
    files = text_preprocessor(checkpoint, loaded.model, task, sentence)
    assert files.text is not None
    text = with_sentence_settings(files.text, sentence, options)
    text = with_chat_template(text, load_tokenizer(checkpoint)) if text.message_format else text
    files = files.with_text(text)
    inputs = files.inputs if text.pools_prompt else (*files.inputs, POOLING_INPUT)
    module, files = (_embedder if embeds else _cross_encoder)(loaded, sentence, files)
    network = loaded.network(module, inputs)
    return Parts(loaded, network, files, lambda saved, processor: sentence_library(saved, sentence, processor))


def _auto_class(checkpoint: Checkpoint, sentence: SentenceFolder | None, embeds: bool) -> str | None:
    named = sentence.auto_class if sentence else "AutoModel" if embeds else None
    config = checkpoint.config
    has_decoder = config.get("is_encoder_decoder") or architecture_of(config).endswith("EncoderModel")
    return (
        "AutoModelForTextEncoding" if named == "AutoModel" and has_decoder and "t5" in config["model_type"] else named
    )


def _embedder(
    loaded: Loaded, sentence: SentenceFolder | None, files: ProcessorFiles
) -> tuple[torch.nn.Module, ProcessorFiles]:
    model, options = loaded.model, loaded.checkpoint.options
    assert files.text is not None
    usual, words = ("lasttoken", "its last token") if is_causal(model) else ("mean", "the mean of its tokens")
    head = sentence_head(sentence, options, usual, files.text.pad_left)
    if not options.pooling and any(s.kind == "Pooling" and not s.config for s in steps_with_pooling(sentence)):
        note = f"The model names no pooling, so sentence_embedding is {words}; see --pooling."
        files = files.noting(note)
    width = model.config.hidden_size
    files = files.and_then(lambda bundle: write_sentence_files(bundle, sentence, head, options, width))
    return SentenceModel(model, head, sentence), files


def _cross_encoder(
    loaded: Loaded, sentence: SentenceFolder | None, files: ProcessorFiles
) -> tuple[torch.nn.Module, ProcessorFiles]:
    model, checkpoint, steps = loaded.model, loaded.checkpoint, sentence.steps if sentence else ()
    assert files.text is not None
    if not steps:
        module, outputs = task_head(model, ("logits",)), model.config.num_labels
    elif [step.kind for step in steps] == ["LogitScore"]:
        ids = [steps[0].config.get(key) for key in ("true_token_id", "false_token_id")]
        module, outputs = token_scorer(loaded, [id for id in ids if id is not None]), 1
    elif steps[-1].config.get("module_output_name") == "scores" and steps[-1].config.get("out_features") == 1:
        head = sentence_head(sentence, checkpoint.options, "mean", files.text.pad_left)
        module, outputs = SentenceModel(model, head, sentence), 1
    else:
        raise OnnxpressError("A cross-encoder's modules must be LogitScore alone, or end in a Dense with one score.")
    activation = ranker_activation(checkpoint.folder, checkpoint.config, outputs)
    # A classifier's scores are a softmax, unless it asks for another activation.
    applies = outputs == 1 if loaded.task is text_ranking.TASK else activation != "identity"
    return module, dataclasses.replace(files, answers=AnswerSettings(activation if applies else None))
