"""Render Jinja templates, escaping names from users and models so that they cannot inject markup."""

from __future__ import annotations

import functools
import json
import re

import jinja2
from markupsafe import Markup, escape

from onnxpress import figures
from onnxpress.text import printable_lines, shortened


def fill(template: str, **values: object) -> str:
    """Render a template. HTML ones escape every value; the others must use the `code`, `cell` or `yaml` filter."""
    return _environment().get_template(template).render(values)


@functools.cache  # it keeps the compiled templates
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxpress.bundle"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        size=figures.size,
        db=figures.decibels,
        closeness=figures.closeness,
        ms=figures.milliseconds,
        agreement=figures.agreement,
        interval=figures.interval,
        retrieval_sentences=figures.retrieval_sentences,
        retrieval_rows=figures.retrieval_rows,
        shortened=functools.partial(shortened, mark="…"),
        commands=_commands,
        code=_code,
        cell=_cell,
        yaml=_yaml,
    )
    return environment


def _finalize(value: object) -> object:
    if isinstance(value, Markup):  # what a filter or a macro has escaped must not be escaped again
        return Markup(printable_lines(str(value)))
    return printable_lines(value) if isinstance(value, str) else value


def _commands(text: str) -> Markup:
    """Escape `text` for HTML, and show as commands the ones of ours that it quotes in backticks."""
    return Markup(re.sub("`(load|run|onnxpress [a-z -]+)`", r"<kbd>\1</kbd>", str(escape(text))))


def _code(text: str) -> str:
    """Wrap `text` in a Markdown code span, the only place where a bare URL does not become a link."""
    line = " ".join(text.split()) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}"


def _cell(text: str) -> str:
    """Escape `text` for a Markdown table, where `|` ends the cell even within a code span."""
    if re.fullmatch("[A-Za-z0-9][A-Za-z0-9 ,-]*", text):
        return text
    return _code(re.sub(r"\\*\|", r"\\|", text))


def _yaml(text: str) -> str:
    return json.dumps(printable_lines(text), ensure_ascii=False).replace("<", r"\u003c")
