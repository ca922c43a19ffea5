"""Render a model's chat template as Transformers does. A template comes with the model, so it runs in a sandbox."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxpress.errors import OnnxpressError, first_line

Message = Mapping[str, Any]  # a role and its content


def conversation(given: str | Sequence[object], system: str | None) -> tuple[dict[str, str], ...]:
    """A text stands for one message from the user."""
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    turns = []
    for message in [{"role": "system", "content": system}] * (system is not None) + messages:
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise OnnxpressError('Each message needs a role and a text, as in {"role": "user", "content": "Hello."}.')
        turns.append({"role": message["role"], "content": message["content"]})
    if not messages or (system is not None and turns[1]["role"] == "system"):
        raise OnnxpressError("A conversation needs a message, and may not have a system message besides --system.")
    return tuple(turns)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are the tokenizer's special tokens, and switches such as add_generation_prompt."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise OnnxpressError(f"The model's chat template is not valid ({first_line(error)}). Mend it.") from error

    def render(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(self._variables, messages=list(messages))
        except Exception as error:  # a template may raise anything
            raise OnnxpressError(f"The model's chat template fails on this input: {first_line(error)}") from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and renders as its content."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own would escape HTML


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
