"""Names the JSON Schema keywords for which vLLM rejects a schema, which its own error omits."""

import json
from collections.abc import Iterator
from typing import Any

from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

from llm_runtime.engines.interface import Grammar

_MAX_QUOTED_CHARACTERS = 200


def describe_unsupported_keywords(grammar: Grammar) -> str | None:
    """Return an error message if `grammar` is a schema with keywords that vLLM rejects.

    Reduces the schema to a minimal one that vLLM's own check rejects, so no list is kept here.
    """
    if grammar.kind != "json":
        return None
    schema, pointer = json.loads(grammar.source), "#"
    if not _is_unsupported(schema):
        return None
    while child := next(_iter_unsupported_children(schema), None):
        pointer, schema = f"{pointer}/{child[0]}", child[1]
    for keyword in list(schema):
        reduced = {name: value for name, value in schema.items() if name != keyword}
        if _is_unsupported(reduced):
            schema = reduced
    keywords = [keyword for keyword in schema if keyword != "type"]
    subject = " together with ".join(keywords)
    if keywords == ["format"]:
        subject = f"format {json.dumps(schema['format'])[:_MAX_QUOTED_CHARACTERS]}"
    return (
        f"the schema has {subject} at {pointer[:_MAX_QUOTED_CHARACTERS]}, which cannot be "
        f"enforced; remove {'it' if len(keywords) == 1 else 'one of them'}"
    )


def _iter_unsupported_children(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, value in schema.items():
        for index, child in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(child, dict) and _is_unsupported(child):
                yield (f"{name}/{index}" if isinstance(value, list) else name), child


def _is_unsupported(schema: dict[str, Any]) -> bool:
    try:
        return bool(has_xgrammar_unsupported_json_features(schema))
    except TypeError:  # `format` is a list or an object
        return True
