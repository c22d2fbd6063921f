"""Maps a request to a percentile that is the same for every turn of a conversation.

It keeps no state, so all routers agree. It hashes decoded text, because a client may serialize an
earlier message differently, or move its cache markers.
"""

import hashlib
import random
from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

_MAX_LEADING_ITEMS = 16
_EMPTY = Raw(b"")

# Decodes the start of an array and skips the rest, so a long conversation allocates no more.
_LeadingItems = msgspec.defstruct(
    "_LeadingItems",
    [(f"item_{index}", Raw, _EMPTY) for index in range(_MAX_LEADING_ITEMS)],
    array_like=True,
)


class _Conversation(Struct):
    messages: Raw
    # These distinguish conversations that start with the same messages.
    user: str | None = None
    prompt_cache_key: str | None = None


class _Message(Struct):
    role: str = ""
    content: Raw = Raw(b"null")


class _ImageUrl(Struct):
    url: str = ""


class _ContentPart(Struct):
    text: str = ""
    image_url: _ImageUrl | str = ""


def compute_percentile(body: bytearray, salt: str) -> int:
    """Return a number from 0 to 99, which is random unless `body` is a chat request."""
    digest = hashlib.sha256(salt.encode())
    try:
        for text in _iter_identifying_texts(msgspec.json.decode(body, type=_Conversation)):
            digest.update(text.encode())
    except (ValueError, RecursionError):
        return random.randrange(100)
    return int.from_bytes(digest.digest()[:8]) % 100


def _iter_identifying_texts(conversation: _Conversation) -> Iterator[str]:
    """Yield the client's identifiers, and the messages up to the first user message."""
    yield f"\0{conversation.user or ''}\0{conversation.prompt_cache_key or ''}"
    for message in _decode_leading_items(conversation.messages, _Message):
        yield f"\0{message.role}\0"
        yield from _iter_content_texts(message.content)
        if message.role == "user":
            return


def _iter_content_texts(content: Raw) -> Iterator[str]:
    if memoryview(content)[0] != ord("["):
        yield msgspec.json.decode(content, type=str | None) or ""
        return
    for part in _decode_leading_items(content, _ContentPart):
        yield part.text
        yield part.image_url if isinstance(part.image_url, str) else part.image_url.url


def _decode_leading_items[T](array: Raw, item_type: type[T]) -> Iterator[T]:
    items = msgspec.structs.astuple(msgspec.json.decode(array, type=_LeadingItems))
    return (msgspec.json.decode(item, type=item_type) for item in items if item)
