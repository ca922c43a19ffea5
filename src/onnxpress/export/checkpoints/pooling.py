"""Pool token embeddings into one vector for each text, and apply the sentence-transformers modules that follow."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.sentence_folder import (
    MODEL_SETTINGS,
    MODULES,
    POOLING_FLAGS,
    SentenceFolder,
    SentenceModule,
    library_mode,
    pooling_modes,
)
from onnxpress.export.source import SourceOptions
from onnxpress.json_files import read_settings, write_json
from onnxpress.runtime.processors.tokenization import POOLING_MASK

Features = dict[str, torch.Tensor]  # what the modules of sentence-transformers pass on, under that library's names
TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"


class Pool(torch.nn.Module):  # type: ignore[misc]
    """Replaces sentence-transformers' Pooling with a form that traces for any prompt length and suits our rewrites."""

    def __init__(self, modes: Sequence[str], pad_left: bool) -> None:
        super().__init__()
        self.modes, self.pad_left = modes, pad_left

    def forward(self, features: Features) -> Features:
        if "pooler" in self.modes:
            return {**features, SENTENCE: features["pooler_output"]}
        parts = [self._pooled(mode, features) for mode in self.modes]
        return {**features, SENTENCE: parts[0] if len(parts) == 1 else torch.cat(parts, 1)}

    def _pooled(self, mode: str, features: Features) -> torch.Tensor:
        hidden, mask = features[TOKENS], features.get(POOLING_MASK, features["attention_mask"])
        if mode == "cls":
            is_first = not self.pad_left and POOLING_MASK not in features
            return hidden[:, 0] if is_first else hidden[torch.arange(mask.shape[0]), mask.argmax(1)]
        if mode == "lasttoken":
            return last_real(hidden, mask)
        if mode == "max":
            return torch.where(mask.unsqueeze(-1).bool(), hidden, -1e9).amax(1)
        weights = (mask * features["attention_mask"].cumsum(1) if mode == "weightedmean" else mask).to(hidden.dtype)
        count = weights.unsqueeze(-1).sum(1).clamp(min=1e-9)
        total = (weights.unsqueeze(1) @ hidden).squeeze(1)  # as a matmul, the sum needs no masked copy of every token
        return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def last_real(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return values[torch.arange(mask.shape[0]), (mask * torch.arange(1, mask.shape[1] + 1)).argmax(1)]


class _Truncate(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Features) -> Features:
        return {**features, SENTENCE: features[SENTENCE][:, : self.width]}


def sentence_head(
    sentence: SentenceFolder | None, options: SourceOptions, usual: str, pad_left: bool
) -> torch.nn.Sequential:
    """Build the modules after the Transformer. `usual` is the pooling if neither the user nor the folder names one."""
    head = torch.nn.Sequential()
    for step in steps_with_pooling(sentence):
        if step.kind != "Pooling":
            assert sentence is not None
            head.append(library_module(sentence, step, options.allow_pickle))
            continue
        modes = [library_mode(options.pooling)] if options.pooling else pooling_modes(step.config) or [usual]
        if not options.pooling and step.config and set(modes) - set(POOLING_FLAGS.values()):
            raise OnnxpressError(f"The pooling {modes} in {step.path} is not supported. Choose one with --pooling.")
        head.append(Pool(modes, pad_left))
    return head.append(_Truncate(sentence.truncate_dim)) if sentence and sentence.truncate_dim else head


def steps_with_pooling(sentence: SentenceFolder | None) -> list[SentenceModule]:
    steps = list(sentence.steps) if sentence else []
    is_pooled = any(step.kind == "Pooling" for step in steps) or (sentence and sentence.feature != TOKENS)
    return steps if is_pooled else [SentenceModule("Pooling", "1_Pooling", {}), *steps]


def library_module(sentence: SentenceFolder, step: SentenceModule, allow_pickle: bool) -> Any:
    from sentence_transformers.sentence_transformer import modules  # it takes seconds to import

    has_weights = step.kind in ("Dense", "LayerNorm")
    if has_weights and not (sentence.folder / step.path / "model.safetensors").is_file() and not allow_pickle:
        raise OnnxpressError(f"{step.path} has no model.safetensors. If you trust its pickle, pass --allow-pickle.")
    try:
        with quiet():
            module = getattr(modules, step.kind).load(str(sentence.folder), subfolder=step.path, local_files_only=True)
    except Exception as error:  # damaged files can fail anywhere
        raise OnnxpressError(f"Cannot load the module in {step.path}: {first_line(error)} Save it again.") from error
    return module.float().eval()


def write_sentence_files(
    bundle: Path, sentence: SentenceFolder | None, head: torch.nn.Sequential, options: SourceOptions, width: int
) -> None:
    """Write the files that sentence-transformers and text-embeddings-inference need to pool as the graph does.

    The files are in the format of sentence-transformers 2, since every version of both libraries reads that.
    """
    if options.pooling == "pooler":  # neither library has this pooling
        return
    for name in ("sentence_bert_config.json", MODEL_SETTINGS):
        if sentence and (sentence.folder / name).is_file():
            shutil.copyfile(sentence.folder / name, bundle / name)
    if options.prompts or options.prompt_name:
        settings = read_settings(bundle / MODEL_SETTINGS)
        settings["prompts"] = {**(settings.get("prompts") or {}), **(options.prompts or {})}
        settings["default_prompt_name"] = options.prompt_name or settings.get("default_prompt_name")
        write_json(bundle / MODEL_SETTINGS, settings)
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (step, module) in enumerate(zip(steps_with_pooling(sentence), head, strict=False), 1):
        place, kind = f"{index}_{step.kind}", f"sentence_transformers.models.{step.kind}"
        listed.append({"idx": index, "name": str(index), "path": place, "type": kind})
        if config := _pooling_config(step.config, module.modes, width) if step.kind == "Pooling" else step.config:
            write_json(bundle / place / "config.json", config)
        if weights := module.state_dict():
            (bundle / place / "model.safetensors").write_bytes(safetensors.torch.save(dict(weights)))
    write_json(bundle / MODULES, listed)


def _pooling_config(own: Mapping[str, Any], modes: list[str], width: int) -> Mapping[str, Any]:
    if modes != [mode for mode in POOLING_FLAGS.values() if mode in modes]:  # the old format cannot state an order
        return own
    flags = {key: mode in modes for key, mode in POOLING_FLAGS.items()}
    return {"word_embedding_dimension": width, **flags, "include_prompt": own.get("include_prompt", True)}
