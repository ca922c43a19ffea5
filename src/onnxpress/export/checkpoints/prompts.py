"""Choose the prompt with which a language model ranks documents, and the tokens whose logits give the score."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.clues import LANGUAGE_MODELS, architecture_of
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.processors.prompt import DOCUMENT, QUERY

Messages = tuple[tuple[str, str], ...]  # each one's role and content
_MAX_PROMPT_BYTES = 1 << 16


@dataclass(frozen=True)
class _Preset:
    prompt: str | Messages
    score_tokens: tuple[str, ...] = ()
    temperature: float = 1.0


# Each as its publisher's model card gives it.
_PRESETS = {
    "qwen3-reranker": _Preset(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        f"<Query>: {QUERY}\n<Document>: {DOCUMENT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ("yes", "no"),
    ),
    "zerank": _Preset((("system", QUERY), ("user", DOCUMENT)), ("Yes",), 5.0),
}
_QUESTION = f"Query: {QUERY}\nDocument: {DOCUMENT}\nDoes the document answer the query? Answer yes or no."


@dataclass(frozen=True)
class Scoring:
    prompt: str  # whole, with any special tokens
    tokens: tuple[str, ...]
    token_ids: tuple[int, ...]
    temperature: float
    notes: tuple[str, ...]


def ranks_by_prompt(options: SourceOptions, config: Mapping[str, Any], has_modules: bool) -> bool:
    """Whether the model is to rank by a prompt. A folder with modules.json does so only if the user gives one."""
    if options.score_tokens is not None or options.prompt is not None:
        return True
    is_language_model = architecture_of(config).endswith(LANGUAGE_MODELS)
    is_meant = options.task == "text-ranking" or (options.task is None and _preset_by_name(options) is not None)
    return is_language_model and is_meant and not has_modules


def find_scoring(options: SourceOptions, tokenizer: Any) -> Scoring:
    preset, notes = _preset(options, tokenizer)
    tokens = options.score_tokens or preset.score_tokens
    if not 1 <= len(tokens) <= 2 or len(set(tokens)) < len(tokens):
        raise OnnxpressError(
            "A language model ranks by the logit of one token, or by the difference of two. Name them with "
            "--score-tokens, as in yes,no."
        )
    temperature = preset.temperature if options.score_temperature is None else options.score_temperature
    if not 0 < temperature < math.inf:
        raise OnnxpressError(f"--score-temperature must be above 0, not {temperature:g}.")
    prompt = (
        _with_start(preset.prompt, tokenizer) if isinstance(preset.prompt, str) else as_chat(preset.prompt, tokenizer)
    )
    if prompt.count(QUERY) != 1 or prompt.count(DOCUMENT) != 1:
        raise OnnxpressError(
            f"--prompt takes {' or '.join(_PRESETS)}, or a template (or its file) that holds {QUERY} and {DOCUMENT} "
            "once each."
        )
    return Scoring(prompt, tokens, tuple(_token_id(token, tokenizer) for token in tokens), temperature, notes)


def as_chat(messages: Messages, tokenizer: Any) -> str:
    """Render `messages` with the model's chat template, up to where its reply starts."""
    try:
        turns = [{"role": role, "content": content} for role, content in messages]
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
    except Exception as error:  # a template may raise anything
        raise OnnxpressError(
            f"The prompt needs the model's chat template, which is missing or fails ({first_line(error)}). "
            "Give the whole prompt with --prompt."
        ) from error


def _preset(options: SourceOptions, tokenizer: Any) -> tuple[_Preset, tuple[str, ...]]:
    if options.prompt is not None:
        return _PRESETS.get(options.prompt) or _Preset(options.prompt), ()
    if name := _preset_by_name(options):
        return _PRESETS[name], (f"Going by the model's name, its prompt is {name}; see --prompt.",)
    note = "No --prompt was given, so the model is asked whether the document answers the query."
    return _Preset((("user", _QUESTION),) if tokenizer.chat_template else f"{_QUESTION}\nAnswer:\n"), (note,)


def _preset_by_name(options: SourceOptions) -> str | None:
    return next((name for name in _PRESETS if name in Path(options.model).name.lower()), None)


def read_prompt(prompt: str) -> str:
    """Return the contents of the file that `prompt` names, or else `prompt` itself."""
    if prompt in _PRESETS or QUERY in prompt or DOCUMENT in prompt or not os.path.isfile(prompt):  # noqa: PTH113 (any text will do)
        return prompt
    try:
        if Path(prompt).stat().st_size > _MAX_PROMPT_BYTES:
            raise OnnxpressError(f"{prompt} is over {_MAX_PROMPT_BYTES // 1024} KB, which is too long for a prompt.")
        return Path(prompt).read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise OnnxpressError(f"{prompt} is not UTF-8 text. Save it again as UTF-8.") from None


def _with_start(prompt: str, tokenizer: Any) -> str:
    """Prepend the BOS token if the tokenizer would add one, since prompts are tokenized without special tokens."""
    adds_one = tokenizer.bos_token is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return f"{tokenizer.bos_token}{prompt}" if adds_one and not prompt.startswith(tokenizer.bos_token) else prompt


def _token_id(token: str, tokenizer: Any) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
        return int(ids[0])
    if token in tokenizer.get_vocab():
        return int(tokenizer.get_vocab()[token])
    raise OnnxpressError(
        f"The score token {token!r} is not one token of this model: it becomes "
        f"{tokenizer.convert_ids_to_tokens(ids)}. Choose another for --score-tokens."
    )
