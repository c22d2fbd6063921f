"""Validates the parts of a request body that its msgspec type cannot."""

from typing import Any, cast

import msgspec

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_runtime.api.protocol import MAX_SEQUENCES, PromptInput

_MAX_FREE_FORM_BYTES = 2**20
_MAX_DEPTH = 64
_MAX_MEMBERS = 1000  # grammar compilation is quadratic in an object's member count


def parse_free_form_json(data: str | msgspec.Raw, expected_type: Any, param: str) -> Any:
    """Parse client-defined JSON, such as a schema, and enforce the size and depth limits."""
    validate_json_size(data, param)
    value = parse_json(data, expected_type, param)
    validate_json_structure(value, param)
    return value


def validate_json_size(data: str | msgspec.Raw, param: str) -> None:
    if len(data) > _MAX_FREE_FORM_BYTES:
        raise RequestError(
            f"{param} has {len(data)} bytes; the limit is {_MAX_FREE_FORM_BYTES}", param=param
        )


def validate_json_structure(value: Any, param: str) -> None:
    level_items = [value]
    for _ in range(_MAX_DEPTH + 1):
        containers = [item for item in level_items if isinstance(item, dict | list)]
        if not containers:
            return
        if any(type(item) is dict and len(item) > _MAX_MEMBERS for item in containers):
            raise RequestError(
                f"{param} has an object with more than {_MAX_MEMBERS} members", param=param
            )
        level_items = [
            child
            for item in containers
            for child in (item.values() if type(item) is dict else item)
        ]
    raise RequestError(f"{param} is nested more than {_MAX_DEPTH} levels deep", param=param)


def split_prompts(prompts: PromptInput, param: str, choice_count: int = 1) -> list[str | list[int]]:
    """Normalize a text, a list of token ids, or a list of either, to a list of prompts."""
    if isinstance(prompts, str):
        return [prompts]
    item_types = set(map(type, prompts))
    if item_types == {int}:
        return [cast(list[int], prompts)]
    if int in item_types:
        raise RequestError(f"{param} mixes token ids with strings or lists", param=param)
    if len(prompts) * choice_count > MAX_SEQUENCES:
        raise RequestError(
            f"{param} has {len(prompts)} items, which gives {len(prompts) * choice_count} "
            f"sequences; the limit is {MAX_SEQUENCES} for one request",
            param=param,
        )
    return cast(list[str | list[int]], prompts)
