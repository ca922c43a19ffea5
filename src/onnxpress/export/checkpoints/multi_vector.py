"""Export a sentence-transformers MultiVectorEncoder. Its modules go into the graph, and its masking into a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.checkpoints.pooling import TOKENS, library_module
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.sentence_transformers import Keywords, around_model
from onnxpress.export.preprocessors import load_tokenizer, text_preprocessor
from onnxpress.export.sentence_folder import MULTI_VECTOR, SentenceFolder, read_sentence_folder, with_sentence_settings
from onnxpress.export.source import Library
from onnxpress.json_files import write_json
from onnxpress.results import Prediction
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks.multi_vector_embedding import DOCUMENT, QUERY, ROLES, TextRole

_MASK = "MultiVectorMask"


class TokenEmbedder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, head: torch.nn.Sequential, width: int | None) -> None:
        super().__init__()
        self.model, self.head, self.width = model, head, width

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        vectors = self.head({TOKENS: self.model(**inputs, return_dict=True).last_hidden_state})[TOKENS]
        return (torch.nn.functional.normalize(vectors[..., : self.width], dim=-1) if self.width else vectors,)


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    options = checkpoint.options
    if (sentence := read_sentence_folder(checkpoint.folder)) is None or sentence.kind != MULTI_VECTOR:
        raise OnnxpressError(f"{task.name} needs a folder that {MULTI_VECTOR} of sentence-transformers saved.")
    loaded = load_model(checkpoint, task)
    files = text_preprocessor(checkpoint, loaded.model, task, sentence)
    assert files.text is not None
    text = with_sentence_settings(files.text, sentence, options)
    if text.pad_left or text.message_format:
        raise OnnxpressError(f"A {MULTI_VECTOR} that pads on the left, or that has a chat template, is not supported.")
    prompts = {QUERY: "", DOCUMENT: "", **text.prompts}
    text = dataclasses.replace(text, prompts=prompts, prefix=prompts[DOCUMENT])
    roles = {
        name: dataclasses.asdict(_role(name, sentence, text, load_tokenizer(checkpoint))) for name in (QUERY, DOCUMENT)
    }
    files = files.with_text(text).and_then(lambda bundle: write_json(bundle / ROLES, roles))
    modules = (library_module(sentence, step, options.allow_pickle) for step in sentence.steps if step.kind != _MASK)
    module = TokenEmbedder(loaded.model, torch.nn.Sequential(*modules), sentence.truncate_dim)
    return Parts(loaded, loaded.network(module, files.inputs), files, _library)


def _role(name: str, sentence: SentenceFolder, text: TextSettings, tokenizer: Any) -> TextRole:
    mask = next((step.config for step in sentence.steps if step.kind == _MASK), None)
    skipping, vocabulary = (mask or {}).get("skiplist_tasks"), tokenizer.get_vocab()
    words = (mask or {}).get("skiplist_words") if name in ([DOCUMENT] if skipping is None else skipping) else ()
    length = sentence.roles.get(f"{name}_length") or text.max_length
    role = TextRole(
        min(length, text.model_max_length or length), [vocabulary[word] for word in words or () if word in vocabulary]
    )
    if name == DOCUMENT:
        return dataclasses.replace(role, kept_ids=(mask or {}).get("keep_only_token_ids") or ())
    if not (expansion := sentence.roles.get("query_expansion")):
        return role
    if mask is None:
        raise OnnxpressError(f"The model sets query_expansion, but has no {_MASK} to score it. Save it again with one.")
    return dataclasses.replace(
        role,
        max_length=expansion["length"] if expansion["strategy"] == "fixed" else role.max_length,
        expand_to=expansion["length"],
        expansion_id=vocabulary[expansion.get("token") or tokenizer.mask_token or tokenizer.eos_token],
        attends=bool(expansion.get("attend")),
    )


def _library(loaded: Loaded, processor: Processor) -> Library:
    def ask(model: Any, samples: Sequence[Sample], keywords: Keywords) -> list[Prediction]:
        encode = model.encode_query if keywords["prompt_name"] == QUERY else model.encode_document
        found = encode([sample.text for sample in samples], **keywords)
        return [Prediction(vectors=tuple(map(tuple, rows.tolist()))) for rows in found]

    library = around_model(loaded, MULTI_VECTOR, "encode_query and encode_document", ask)
    return dataclasses.replace(library, further_calls={"queries": Call(prompt_name=QUERY)})
