"""Extracts a custom tool's input from its function's arguments, `{"input": "..."}`."""

import json
import re

from llm_core.translation.writer import parse_arguments

_PREFIX_PATTERN = re.compile(r'\s{0,16}\{\s{0,16}"input"\s{0,16}:\s{0,16}"')
# String content up to the closing quote or an incomplete escape. Surrogates match only in pairs.
_CONTENT_PATTERN = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*+'
)
_SUFFIX_PATTERN = re.compile(r'"\s{0,16}\}\s{0,16}\Z')
_MAX_PENDING_LENGTH = 128


class CustomInputDecoder:
    def __init__(self) -> None:
        self._has_prefix = False
        self._pending = ""
        self._remainder: list[str] = []  # all fragments from the one at which decoding stalled

    def feed(self, fragment: str) -> str:
        """Return the input that `fragment` of the arguments completes."""
        if len(self._pending) > _MAX_PENDING_LENGTH:
            self._remainder.append(fragment)
            return ""
        self._pending += fragment
        if not self._has_prefix:
            if not (prefix := _PREFIX_PATTERN.match(self._pending)):
                return ""
            self._has_prefix, self._pending = True, self._pending[prefix.end() :]
        content = _CONTENT_PATTERN.match(self._pending)
        assert content  # the pattern matches an empty string
        self._pending = self._pending[content.end() :]
        return str(json.loads(f'"{content[0]}"', strict=False))

    def flush(self) -> str:
        """Return the rest of the input. Malformed arguments reach the tool, which reports them."""
        rest = self._pending + "".join(self._remainder)
        if not self._has_prefix:
            value = (parse_arguments(rest) or {}).get("input")
            return value if isinstance(value, str) else rest
        is_valid_end = parse_arguments('{"input":"' + rest) is not None
        return "" if is_valid_end else _SUFFIX_PATTERN.sub("", rest)
