"""Render a model's chat template as Transformers does. A template comes with the model, so it runs in a sandbox."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxpress.errors import OnnxpressError, first_line

Message = Mapping[str, Any]  # a role and its content
# Transformers takes these as options of `apply_chat_template`, and never hands them to the template.
_NOT_VARIABLES = {"messages", "conversation", "chat_template", "continue_final_message", "sanitize_control_tokens"}
_NOT_VARIABLES |= {"tokenize", "truncation", "max_length", "padding", "tokenizer_kwargs"}


def conversation(given: str | Sequence[object], system: str | None) -> tuple[Message, ...]:
    """Validate a conversation, or wrap a text as one user message. Extra keys are kept for the template to read."""
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    turns: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    for message in messages:
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise OnnxpressError('Each message needs a role and a text, as in {"role": "user", "content": "Hello."}.')
        turns.append({key: value for key, value in message.items() if value is not None})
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
            self.variable_names = jinja2.meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateError as error:
            raise OnnxpressError(f"The model's chat template is not valid ({first_line(error)}). Mend it.") from error

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        if refused := _NOT_VARIABLES.intersection(variables or ()):
            raise OnnxpressError(f"{min(refused)} is not supported in --chat-template-kwargs. Leave it out.")
        try:
            return self._template.render({**self._variables, **(variables or {})}, messages=list(messages))
        except Exception as error:  # a template may raise anything
            raise OnnxpressError(f"The model's chat template fails on this input: {first_line(error)}") from error


class _GenerationTag(Extension):
    """Supports {% generation %}, which marks the assistant's text for training. It renders as its content."""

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
