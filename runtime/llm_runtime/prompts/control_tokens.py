"""Locates control-token text that came from a client in a rendered prompt.

Before rendering, a random numeric sentinel is inserted after the first character of every possible
control token. Digits are unchanged by a template's trimming, quoting and JSON encoding, so the
sentinel marks the client's text in the output. A client cannot guess it.

A template can also create a token by deleting text, such as reasoning, from the middle of it. So
every symbol that starts some control token is marked, whatever follows it. The exception is a
symbol in a string that the template may search for, such as `</think>`. Letters, digits and spaces
are too common for that: they are marked where a token's prefix precedes such a string.
"""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate, groupby
from typing import Any

import regex  # unlike `re`, it releases the GIL while searching

from llm_core.errors import RequestError

_END_OF_STRING = r"\s*+\Z"
# Templates compare these fields' values with names, as they do mapping keys.
_NAME_FIELDS = frozenset({"role", "type"})
# A trie nests once per character, and a template's literal may be a whole system prompt.
_MAX_TAG_PREFIX_LENGTH = 16


def is_symbol(character: str) -> bool:
    return not (character.isalnum() or character.isspace())


def build_trie_pattern(tokens: Iterable[str], *, boundary: str = "") -> str:
    """Build a regex that matches the longest of `tokens`.

    It is a trie, so matching time does not grow with the token count. A token's prefix also
    matches if the regex `boundary` follows it.
    """
    branches = []
    for first_character, group in groupby(
        sorted(set(tokens), reverse=True), key=lambda token: token[:1]
    ):
        suffixes = [token[1:] for token in group]
        branches.append(
            first_character
            and regex.escape(first_character) + _build_suffix_pattern(suffixes, boundary)
        )
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _build_suffix_pattern(suffixes: list[str], boundary: str) -> str:
    if suffixes == [""]:
        return ""
    pattern = build_trie_pattern(suffixes, boundary=boundary)
    return f"(?:{pattern}|{boundary})" if boundary else pattern


def _compile_marked_pattern(
    tokens: Collection[str], template_literals: Collection[str], word_boundary: str
) -> regex.Pattern[str]:
    """Compile the regex for the characters to mark.

    A token's prefix at the end of one string may be completed by the next string. For tokens that
    do not start with a symbol, `word_boundary` replaces the end of the string.
    """
    start_patterns = []
    for first_character, group in groupby(sorted(tokens), key=lambda token: token[0]):
        boundary = _END_OF_STRING if is_symbol(first_character) else word_boundary
        suffix_pattern = _build_suffix_pattern([token[1:] for token in group], boundary)
        start_patterns.append(f"{regex.escape(first_character)}(?={suffix_pattern})")
    token_start_pattern = regex.compile("|".join(start_patterns) or "(?!)")

    symbols = {token[0] for token in tokens if is_symbol(token[0])}
    searched_strings = [
        literal
        for literal in template_literals
        if not symbols.isdisjoint(literal) and not token_start_pattern.search(literal)
    ]
    skip_patterns = [
        f"{regex.escape(text)}(*SKIP)(*FAIL)"
        for text in sorted(searched_strings, key=len, reverse=True)
    ]
    return regex.compile(
        "|".join([token_start_pattern.pattern, *skip_patterns, *map(regex.escape, symbols)])
    )


class ControlTokenLocator:
    def __init__(self, tokens: Collection[str], template_literals: Collection[str]) -> None:
        # A single-character token cannot be split, and is not used as a turn marker.
        tokens = [token for token in tokens if len(token) > 1]
        self._token_pattern = regex.compile(build_trie_pattern(tokens))
        self._template_literals = frozenset(template_literals)
        tag_prefixes = [
            text[:_MAX_TAG_PREFIX_LENGTH]
            for text in template_literals
            if len(text) > 1 and is_symbol(text[0])
        ]
        word_boundary = rf"\s*+(?:\Z|{build_trie_pattern(tag_prefixes)})"
        self._text_pattern = _compile_marked_pattern(tokens, template_literals, word_boundary)
        # Too many names end with the first letter of a token.
        self._name_pattern = _compile_marked_pattern(tokens, template_literals, "")

    def render(self, render: Callable[..., str], *arguments: Any) -> tuple[str, list[int]]:
        """Return `render(*arguments)`, and an offset inside each control token from `arguments`."""
        sentinel = str(10**19 + secrets.randbelow(10**19))
        try:
            segments = render(*self._insert_sentinels(arguments, sentinel)).split(sentinel)
        except RequestError as error:
            raise RequestError(str(error).replace(sentinel, ""), param=error.param) from None
        except RecursionError:
            raise RequestError("the request is nested too deeply", param="messages") from None
        text = "".join(segments)
        offsets = accumulate(map(len, segments[:-1]))
        return text, [offset for offset in offsets if self._token_pattern.match(text, offset - 1)]

    def _insert_sentinels(self, value: Any, sentinel: str, *, is_name: bool = False) -> Any:
        if isinstance(value, str):
            is_name = is_name or value in self._template_literals
            pattern = self._name_pattern if is_name else self._text_pattern
            return pattern.sub(rf"\g<0>{sentinel}", value) if pattern.search(value) else value
        if isinstance(value, list | tuple):
            return [self._insert_sentinels(item, sentinel, is_name=is_name) for item in value]
        if isinstance(value, Mapping):
            return {
                self._insert_sentinels(key, sentinel, is_name=True): self._insert_sentinels(
                    item, sentinel, is_name=key in _NAME_FIELDS
                )
                for key, item in value.items()
            }
        return value
