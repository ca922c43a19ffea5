"""Reference answers for an ONNX file: Transformers prepares its inputs, and sentence-transformers pools its outputs."""

from __future__ import annotations

import dataclasses

import torch

from onnxpress.export.checkpoints.pooling import SENTENCE, TOKENS, library_module
from onnxpress.export.file_pooling import HIDDEN
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.preprocessing import image_library, text_library
from onnxpress.export.libraries.raw_inputs import stated_length
from onnxpress.export.preprocessors import load_tokenizer
from onnxpress.export.sentence_folder import SentenceFolder
from onnxpress.export.source import Library
from onnxpress.json_files import read_settings
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.tokenization import POOLING_MASK
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tensors import Runner, Tensors


def file_library(
    beside: Checkpoint, processor: Processor, sentence: SentenceFolder | None, pools: bool
) -> Library | str:
    """Return the reference for an ONNX file, or why there is none. With `pools`, `sentence`'s modules follow it."""
    if processor.task.kind is Kind.IMAGE:
        return image_library(beside, processor)
    text = processor.text_settings
    assert text is not None
    if text.message_format:
        return "sentence-transformers cannot load an ONNX file, and only it applies this chat template"
    tokenizer = load_tokenizer(beside)
    for name, value in sentence.tokenizer.items() if sentence else ():
        setattr(tokenizer, name, value)
    if positions := stated_length(read_settings(beside.folder / "config.json").get("max_position_embeddings")):
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    tokenizer.model_max_length = beside.options.max_length or tokenizer.model_max_length
    library = text_library(tokenizer, processor)
    if sentence is None or not pools:
        return library
    modules = torch.nn.Sequential(*(library_module(sentence, s, beside.options.allow_pickle) for s in sentence.steps))

    def pooled(run: Runner) -> Runner:
        def answer(feed: Tensors) -> Tensors:
            features = {
                TOKENS: torch.tensor(run(feed)[HIDDEN]).float(),
                "attention_mask": torch.tensor(feed["attention_mask"]),
                "prompt_length": int((feed[POOLING_MASK] == 0).sum()),
            }
            with torch.no_grad():
                return {SENTENCE: modules(features)[SENTENCE][:, : sentence.truncate_dim].numpy()}

        return answer

    return dataclasses.replace(
        library,
        name=f"{library.name}, pooled by sentence-transformers",
        answer=lambda samples, call, original: library.answer(samples, call, pooled(original)),
    )
