"""The OpenAI API's paths, message parts, server-sent events and error bodies."""

from typing import Any

import msgspec
from msgspec import Struct

from llm_core.errors import NotFoundError, RequestError


class TextPart(Struct, tag="text"):
    text: str


class ImageUrl(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class FunctionCall(Struct):
    name: str
    arguments: str | None = None


# The chat field for Messages' `budget_tokens`. A backend that cannot enforce it ignores it, whereas
# it rejects `thinking_token_budget`.
THINKING_BUDGET_HINT = "thinking_budget_hint"

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"
RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")
SCORE_PATHS = ("/v1/score", "/score")
TRANSCRIPTIONS_PATH = "/v1/audio/transcriptions"
TOKENIZE_PATH = "/tokenize"
DETOKENIZE_PATH = "/detokenize"
INFERENCE_PATHS = (
    CHAT_PATH,
    RESPONSES_PATH,
    MESSAGES_PATH,
    COUNT_TOKENS_PATH,
    COMPLETIONS_PATH,
    EMBEDDINGS_PATH,
    *RERANK_PATHS,
    *SCORE_PATHS,
    TRANSCRIPTIONS_PATH,
    TOKENIZE_PATH,
    DETOKENIZE_PATH,
)
# An Ingress and the public port must know these by name, and route all others by their prefix.
NON_V1_PATHS = tuple(path for path in INFERENCE_PATHS if not path.startswith("/v1/"))
DONE_EVENT = b"data: [DONE]\n\n"
FALLBACK_HEADER = b"x-llmservice-fallback"
USAGE_HEADER = b"x-llmservice-usage"  # the token usage of a response whose body has none, as JSON
AUDIO_TOKENS_PER_SECOND = 50  # the length of Whisper's encoder output
FAIL_FAST_HEADER = b"x-llmservice-fail-fast"  # the request does not wait for a service that is down
MODEL_AUTHORIZATION_HEADER = b"x-llmservice-model-authorization"  # a key for behind the gateway

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

encode_json = msgspec.json.Encoder().encode


def encode_event(payload: object) -> bytes:
    return b"data: %b\n\n" % encode_json(payload)


def encode_event_without_choices(payload: object) -> bytes:
    """Encode an event that has no `choices`.

    Many clients read `choices[0]` from every line that has the word "content" in it. A model's
    name or an error may have that word, so it is encoded with a JSON escape.
    """
    return encode_event(payload).replace(b"content", rb"c\u006fntent")


def build_model_card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "llmservice"}


def build_response_envelope(
    response_id: str, object_type: str, created: int, model: str
) -> dict[str, Any]:
    return {"id": response_id, "object": object_type, "created": created, "model": model}


def build_usage(
    prompt_tokens: int,
    completion_tokens: int,
    cached_tokens: int | None,
    reasoning_tokens: int | None = None,
) -> dict[str, Any]:
    counts: dict[str, Any] = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    if cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    if reasoning_tokens:
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return counts


def build_route_not_found_error(method: str, path: str) -> NotFoundError:
    return NotFoundError(
        f"there is no {method} {path[:200]}; GET /v1/models, or POST {', '.join(INFERENCE_PATHS)}"
    )


def build_error_body(error: RequestError) -> dict[str, Any]:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    return {
        "error": {
            "message": str(error),
            "type": error_type,
            "param": error.param,
            "code": error.code,
        }
    }


def build_error_headers(error: RequestError) -> dict[str, str]:
    if error.status == 401:
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": str(error.retry_after)} if error.status in (429, 503) else {}
