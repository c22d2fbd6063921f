"""Extracts the links, anchors, code blocks and commands of the manual."""

import re
import shlex
from functools import cache
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.support.paths import REPOSITORY_ROOT

PAGES = [
    *(REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "benchmarks/README.md")),
    *sorted(REPOSITORY_ROOT.glob("docs/**/*.md")),
]


@cache
def _parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _get_inline_tokens(page, *kinds):
    return [
        each for token in _parse_page(page) for each in token.children or () if each.type in kinds
    ]


def get_links(page):
    return [
        each.attrGet("href") or each.attrGet("src")
        for each in _get_inline_tokens(page, "link_open", "image")
    ]


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    tokens = _parse_page(page)
    titles = (after for token, after in pairwise(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.content).lower().replace(" ", "-") for title in titles}


def get_code_blocks(page, language):
    return [
        token.content
        for token in _parse_page(page)
        if token.type == "fence" and token.info == language
    ]


def get_commands(page):
    """Return the argv of each command in a shell block, and of inline `llmservice` commands."""
    lines = [
        line
        for block in get_code_blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    lines += [
        line
        for block in get_code_blocks(page, "console")
        for line in re.findall(r"(?m)^\$ (.*)", block)
    ]
    mentions = (each.content for each in _get_inline_tokens(page, "code_inline"))
    # A mention may stop at a flag that takes a value.
    lines += [
        re.sub(r"( --\S+)$", r"\1 VALUE", text)
        for text in mentions
        if text.startswith("llmservice ")
    ]
    commands = []
    for line in lines:
        for part in re.split(r" (?:\||&&) ", line):
            words = shlex.split(part.removesuffix("&"), comments=True)
            while words and re.match(r"[A-Z_]+=", words[0]):
                words.pop(0)
            if words:
                commands.append([words[0].rpartition("/")[2], *words[1:]])
    return commands
