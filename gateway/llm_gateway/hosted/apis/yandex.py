"""Calls YandexGPT's native API, which FastChat entries use and which reports stream usage."""

from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Struct, field

from llm_core.errors import RequestError
from llm_core.openai.protocol import TextPart
from llm_gateway.hosted.apis.messages import HistoryMessage, convert_field
from llm_gateway.hosted.apis.urls import complete_url
from llm_gateway.hosted.call import Call, build_truncated_error, lines
from llm_gateway.hosted.deltas import Delta, ProviderOutput, Usage
from llm_gateway.hosted.errors import ProviderError

_PATH = "/foundationModels/v1/completion"
_OPTION_NAMES = {"temperature": "temperature", "max_tokens": "maxTokens"}
_FINISH_REASONS = {
    "ALTERNATIVE_STATUS_FINAL": "stop",
    "ALTERNATIVE_STATUS_TRUNCATED_FINAL": "length",
    "ALTERNATIVE_STATUS_CONTENT_FILTER": "content_filter",
}


class _AlternativeMessage(Struct):
    text: str = ""


class _Alternative(Struct):
    message: _AlternativeMessage = field(default_factory=_AlternativeMessage)
    status: str = ""


class _YandexUsage(Struct, rename="camel"):
    input_text_tokens: int = 0
    total_tokens: int = 0


class _YandexResult(Struct):
    alternatives: list[_Alternative] = []
    usage: _YandexUsage | None = None


class _StreamLine(Struct):
    result: _YandexResult | None = None
    error: Any = None


_decode_line = msgspec.json.Decoder(_StreamLine, strict=False).decode  # integers arrive as strings


async def call_yandex(call: Call) -> AsyncGenerator[ProviderOutput, None]:
    """Stream a response from YandexGPT, converting its cumulative text to deltas."""
    url, headers = (
        complete_url(call.endpoint.api_base, _PATH),
        {"Authorization": f"Api-Key {call.key}"},
    )
    sent_length, finish_reason = 0, None
    async with call.post(url, _build_body(call), headers) as response:
        async for line in lines(response):
            if not line:
                continue
            stream_line = _decode_line(line)
            if not stream_line.result:
                raise ProviderError.from_body(
                    stream_line.error or "a stream line has no result field"
                )
            for alternative in stream_line.result.alternatives[:1]:
                # Each line holds the cumulative text, unless the content filter replaced it.
                finish_reason = _FINISH_REASONS.get(alternative.status)
                is_replaced = sent_length and finish_reason == "content_filter"
                new_text = "" if is_replaced else alternative.message.text[sent_length:]
                sent_length += len(new_text)
                yield Delta(content=new_text, finish_reason=finish_reason)
            if usage := stream_line.result.usage:
                prompt_tokens = usage.input_text_tokens
                yield Usage(prompt_tokens, max(0, usage.total_tokens - prompt_tokens))
    if not finish_reason:
        raise build_truncated_error()


def _build_body(call: Call) -> dict[str, Any]:
    folder_id, model = call.endpoint.folder_id, call.endpoint.model_name
    options = {_OPTION_NAMES[name]: value for name, value in call.fields.items()}
    return {
        "modelUri": model if "://" in model else f"gpt://{folder_id}/{model}",
        "completionOptions": {"stream": True, **options},
        "messages": [
            *map(_convert_message, convert_field(call.messages, list[HistoryMessage], "messages"))
        ],
    }


def _convert_message(message: HistoryMessage) -> dict[str, str]:
    texts = [part.text for part in message.parts if isinstance(part, TextPart)]
    if message.role == "tool" or message.tool_calls or len(texts) < len(message.parts):
        raise RequestError("messages: this model takes only text", param="messages")
    return {"role": "system" if message.is_system else message.role, "text": "\n".join(texts)}
