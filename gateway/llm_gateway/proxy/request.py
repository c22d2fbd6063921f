"""A client's request: the fields needed for routing, and the body to send upstream."""

import copy
import re
import secrets
import string
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from llm_core.balancing import PromptHashes, hash_prompt_blocks
from llm_core.contracts import prefix_query
from llm_core.contracts.cache_scope import SCOPE_HEADER, combine_scopes
from llm_core.contracts.canary import VERSION_HEADER
from llm_core.contracts.stream_resume import ResumeState
from llm_core.errors import RequestError, UnavailableError
from llm_core.http.asgi import RequestBodyReader, Scope
from llm_core.openai import protocol
from llm_core.openai.parsing import parse_json
from llm_core.translation.routes import TRANSLATED_ROUTES

_MAX_STREAM_OPTIONS_BYTES = 4096
_MAX_PARSED_MESSAGES_BYTES = 2**20  # larger ones are hashed unparsed, to bound memory
_BYTES_PER_TOKEN = 4
_INLINE_FILE_PATTERN = re.compile(rb';base64,[^"]*')
_ABSENT = Raw(b"null")
# Salts the cache scope of an unverified key. A slow hash would let anyone stall the event loop.
_PROCESS_SECRET = secrets.token_bytes(32)
_FALLBACK_HEADER = protocol.FALLBACK_HEADER.decode()
# Hop-by-hop and framing headers, compression (which would hide the usage), and the API key.
_PASSTHROUGH_DROPPED_HEADERS = {
    *(b"connection", b"keep-alive", b"upgrade", b"te", b"expect", b"proxy-authorization"),
    *(b"content-length", b"transfer-encoding", b"accept-encoding", b"authorization"),
}


class RoutingFields(Struct, gc=False):
    model: str | None = None
    stream: bool | None = None
    stream_options: Raw = _ABSENT
    messages: Raw = _ABSENT
    prompt: Raw = Raw(b"")
    cache_salt: Raw = _ABSENT


class _StreamUsageOption(Struct, gc=False):
    include_usage: bool | None = None


class _RoutingMessage(Struct, gc=False):
    role: str = ""
    content: Raw = _ABSENT


_decode_messages = msgspec.json.Decoder(list[_RoutingMessage]).decode


class InferenceRequest:
    def __init__(self, scope: Scope, headers: dict[str, str], body: bytearray) -> None:
        fields = self._read_fields(body)
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.body, self.size_bytes = body, len(body)
        self.model = fields.model
        self.prompt_hashes = _hash_prompt(fields)
        if fields.cache_salt != _ABSENT:
            self.prompt_hashes = self.prompt_hashes.apply_salt(memoryview(fields.cache_salt))
        self.headers = headers | {
            prefix_query.HEADER: prefix_query.encode_block_hashes(self.prompt_hashes.block_hashes)
        }
        self.body_overrides: Mapping[str, Any] = {}  # fields that replace the client's
        self.is_stream, self.include_usage = bool(fields.stream), False
        self._stream_options: dict[str, Any] = {}
        if self.is_stream and fields.stream_options != _ABSENT:
            self._read_stream_options(fields.stream_options)

    @property
    def estimated_prompt_tokens(self) -> int:
        """An estimate from the body's size, used until a replica reports the usage."""
        inline_file_bytes = sum(
            match.end() - match.start() for match in _INLINE_FILE_PATTERN.finditer(self.body)
        )
        return (self.size_bytes - inline_file_bytes) // _BYTES_PER_TOKEN

    @property
    def is_fallback_disabled(self) -> bool:
        return _FALLBACK_HEADER in self.headers

    @property
    def fails_fast(self) -> bool:
        return protocol.FAIL_FAST_HEADER.decode() in self.headers

    def is_error_status(self, status: int) -> bool:
        return status >= 300

    def build_fallback_request(self, model: str | None, *, forwards_key: bool) -> Self:
        """Return a copy for the fallback service.

        The copy cannot fall back again, which prevents a loop between two routers. Unless
        `forwards_key` is set, a cache scope replaces the API key.
        """
        fallback_request = copy.copy(self)
        fallback_request.body_overrides = {"model": model}
        fallback_request.headers = self.headers | {_FALLBACK_HEADER: "never"}
        fallback_request.headers.pop(VERSION_HEADER, None)  # it names this service's version
        if not forwards_key and (key := fallback_request.headers.pop("authorization", None)):
            outer_scope = self.headers.get(SCOPE_HEADER)
            fallback_request.headers[SCOPE_HEADER] = combine_scopes(
                _PROCESS_SECRET, key, outer_scope
            )
        return fallback_request

    def build_upstream_request(
        self, *, with_checkpoints: bool, resume: ResumeState | None
    ) -> tuple[Mapping[str, str], bytes | AsyncIterator[bytes]]:
        """Return the headers and the body to send to a replica."""
        overrides = dict(self.body_overrides)
        if self.is_stream:
            gateway_options = {
                "include_usage": True,
                "progress": with_checkpoints,
                "resume": resume,
            }
            overrides["stream_options"] = self._stream_options | gateway_options
        body_prefix, body_suffix = (
            self._append_fields(overrides) if overrides else (memoryview(self.body), b"")
        )
        if self.size_bytes <= RequestBodyReader.LARGE_BODY_BYTES:
            return self.headers, b"".join((body_prefix, body_suffix))
        content_length = str(len(body_prefix) + len(body_suffix))
        return self.headers | {"content-length": content_length}, _iter_body_chunks(
            body_prefix, body_suffix
        )

    def _append_fields(self, overrides: Mapping[str, Any]) -> tuple[memoryview, bytes]:
        """Return the body without its end, and a new end. Of duplicate fields, the last applies."""
        separator = b"," if b'"' in self.body else b""
        body_prefix = memoryview(self.body)[: self.body.rfind(b"}")]
        return body_prefix, separator + protocol.encode_json(overrides)[1:]

    def _read_fields(self, body: bytearray) -> RoutingFields:
        return parse_json(body, RoutingFields)

    def _read_stream_options(self, options: Raw) -> None:
        name = "stream_options"
        if len(options) > _MAX_STREAM_OPTIONS_BYTES:
            raise RequestError(
                f"{name} is larger than {_MAX_STREAM_OPTIONS_BYTES >> 10} KiB", param=name
            )
        self.include_usage = bool(parse_json(options, _StreamUsageOption, name).include_usage)
        self._stream_options = parse_json(options, dict[str, Raw], name)


class TranslatedRequest(InferenceRequest):
    """A Responses or Messages request. Upstream, it is a chat or tokenization request."""

    def __init__(
        self, scope: Scope, headers: dict[str, str], body: bytearray, body_reader: RequestBodyReader
    ) -> None:
        route = TRANSLATED_ROUTES[scope["path"]]
        with body_reader.reserve_for_parsing(body):
            translated_body, self.writer = route.translate_request(bytes(body))
        body_reader.replace(body, translated_body)
        super().__init__({**scope, "path": route.target_path}, headers, body)


class PassthroughRequest(InferenceRequest):
    """A request for a route that only a custom command serves. Its body is not parsed."""

    def __init__(self, scope: Scope, headers: dict[str, str], body: bytearray) -> None:
        super().__init__(scope, headers, body)
        query = quote(scope["query_string"], safe=string.punctuation.replace("#", ""))
        self.path = quote(self.path) + (query and f"?{query}")
        for name, value in scope["headers"]:
            if name not in _PASSTHROUGH_DROPPED_HEADERS:
                self.headers[name.decode(errors="replace")] = value.decode(errors="replace")

    @property
    def estimated_prompt_tokens(self) -> int:
        return super().estimated_prompt_tokens if "json" in self.headers["content-type"] else 0

    @property
    def is_fallback_disabled(self) -> bool:
        return True

    def is_error_status(self, status: int) -> bool:
        """Only 503 (not serving) is an upstream error. Other responses are forwarded unchanged."""
        return status == UnavailableError.status

    def _read_fields(self, body: bytearray) -> RoutingFields:
        return RoutingFields()


def _hash_prompt(fields: RoutingFields) -> PromptHashes:
    """Hash the prompt's raw JSON. A client encodes the same text the same way each time."""
    if fields.messages == _ABSENT:
        return hash_prompt_blocks([memoryview(fields.prompt)])
    if len(fields.messages) <= _MAX_PARSED_MESSAGES_BYTES:
        try:
            messages = _decode_messages(fields.messages)
        except (ValueError, RecursionError):
            pass  # the replica reports the validation error
        else:
            assistant_indexes = [
                index for index, message in enumerate(messages) if message.role == "assistant"
            ]
            texts = [memoryview(message.content) for message in messages]
            return hash_prompt_blocks(
                texts, previous_turn_part_count=max(assistant_indexes, default=0)
            )
    return hash_prompt_blocks([memoryview(fields.messages)])


async def _iter_body_chunks(body_prefix: memoryview, body_suffix: bytes) -> AsyncIterator[bytes]:
    """Yield a large body in chunks, so that neither this process nor a socket copies all of it."""
    for start in range(0, len(body_prefix), RequestBodyReader.LARGE_BODY_BYTES):
        yield bytes(body_prefix[start : start + RequestBodyReader.LARGE_BODY_BYTES])
    yield body_suffix
