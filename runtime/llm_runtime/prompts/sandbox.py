"""The Jinja sandbox for all chat templates, compatible with the environment of transformers."""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for training. Inference renders only its body."""

    tags = {"generation"}  # noqa: RUF012 - declared by the base class

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_current_time(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _dump_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, and models were trained on neither.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _dump_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=_format_current_time)


@cache
def compile_template(source: str) -> Template:
    return _SANDBOX.from_string(source)


def find_string_literals(source: str) -> set[str]:
    """Return the strings in a template's expressions, which include those that it searches for."""
    constants = _SANDBOX.parse(source).find_all(nodes.Const)
    return {constant.value for constant in constants if isinstance(constant.value, str)}
