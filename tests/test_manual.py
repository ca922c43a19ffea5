"""Hold the README and docs/ to their own links and to the command line."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from onnxpress.cli.commands import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    path: MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
    for path in (*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")))
}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def options(command):
    return [parameter for parameter in command.params if parameter.param_type_name == "option"]


TOP = get_command(app)
FLAGS = {
    name: {"--help", *(flag for option in options(command) for flag in (*option.opts, *option.secondary_opts))}
    for name, command in TOP.commands.items()
}


@pytest.fixture(autouse=True)
def _thrifty_builds():
    """In place of conftest's, which imports PyTorch: nothing is built here."""


def spans(page):
    return [span for block in PAGES[page] for span in block.children or ()]


def links(page):
    """The file and the anchor of each relative link."""
    addresses = filter(None, (span.attrs.get("href") or span.attrs.get("src") for span in spans(page)))
    parts = (address.partition("#") for address in addresses if "://" not in address)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them from headings."""
    blocks = PAGES[page]
    headings = (blocks[index + 1].content for index, block in enumerate(blocks) if block.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_lines(page):
    """The words after `onnxpress`, in each line of a code block that starts with it."""
    code = "\n".join(block.content for block in PAGES[page] if block.type == "fence").replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:\$ )?onnxpress (.*)", code, re.MULTILINE)]


def flags_in_the_manual():
    code = [span.content for page in PAGES for span in spans(page) if span.type == "code_inline"]
    code += [" ".join(words) for page in PAGES for words in command_lines(page)]
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(code)))


@every_page
def test_links_and_anchors_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


@every_page
def test_command_lines_name_real_commands_and_flags(page):
    for name, *words in command_lines(page):
        assert name in FLAGS
        given = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
        assert given <= FLAGS[name], f"{name} has no {given - FLAGS[name]}"


def test_every_command_and_flag_is_in_the_manual():
    assert {words[0] for page in PAGES for words in command_lines(page)} == set(FLAGS)
    top = {flag for option in options(TOP) for flag in option.opts}
    assert top.union(*FLAGS.values()) - flags_in_the_manual() == set()
