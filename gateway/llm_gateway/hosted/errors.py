"""Parses provider errors, and translates them to client errors with the API key redacted."""

import logging
import re
from typing import Any

import msgspec

from llm_core.errors import (
    LLMServiceError,
    RequestError,
    TooManyRequestsError,
    UnavailableError,
    escape_unprintable,
)
from llm_core.http.client import parse_retry_after

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 1000
_KEY_FRAGMENT_LENGTH = 8  # about as many characters as a masked key reveals
_MAX_PLACEHOLDER_KEY_LENGTH = 3  # a key this short, such as "-", is a placeholder
# Google returns 400 for an invalid key.
_INVALID_KEY_PATTERN = re.compile(
    r"API key (not valid|expired)|(valid|incorrect) API key", re.IGNORECASE
)
_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "insufficient_quota": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
    "timeout_error": 504,
}


class ProviderError(LLMServiceError):
    """A provider's failure. `status` is the provider's, and `message` may contain the API key."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 502,
        code: str = "",
        param: str = "",
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    @classmethod
    def from_body(cls, body: object, status: int = 200, retry_after: str = "") -> "ProviderError":
        """Parse an error body in any common format. With status 200, infer it from the body."""
        error = _unwrap_error_body(body)
        detail = error.get("message") or error.get("detail") or error.get("title") or ""
        code, param = (error.get(name) for name in ("code", "param"))
        if status == 200 or code == "insufficient_quota":  # a 429 that is not retryable
            status = _infer_status(error)
        return cls(
            detail if isinstance(detail, str) else msgspec.json.encode(detail).decode(),
            status=status,
            code=code if isinstance(code, str) else "",
            param=param if isinstance(param, str) else "",
            retry_after=parse_retry_after(retry_after),
        )


class ProviderFailedError(RequestError):
    status = 502
    code = "provider_failed"


def translate_provider_error(error: ProviderError, model: str, key: str) -> RequestError:
    """Translate `error` to the error that the client receives, with `key` redacted."""
    detail, code, param = (_redact_key(key, text) for text in (str(error), error.code, error.param))
    provider_label = f"the provider of {model}"
    if error.status in (400, 413, 422) and not _INVALID_KEY_PATTERN.search(detail):
        return RequestError(
            f"{provider_label} rejected the request: {detail}",
            code=code or None,
            param=param or None,
        )
    if error.status == 429:
        message = f"{provider_label} rate-limited the gateway: {detail}"
        return TooManyRequestsError(
            message, code="provider_rate_limited", retry_after=error.retry_after
        )
    if error.status < 500 and error.status not in (408, 409):
        return build_misconfigured_error(model, f"its provider returned {error.status}: {detail}")
    log.warning(
        "The provider of %s failed (%d)", model, error.status
    )  # `detail` may quote a prompt
    if error.status in (503, 529):
        message = f"{provider_label} is unavailable: {detail}"
        return UnavailableError(message, code="provider_unavailable", retry_after=error.retry_after)
    return ProviderFailedError(f"{provider_label} failed: {detail}")


def build_misconfigured_error(model: str, reason: str) -> ProviderFailedError:
    """Log the reason and return a generic error: clients must not see configuration details."""
    log.error("%s cannot be used: %s", model, escape_unprintable(reason))
    message = f"the gateway's API key or settings for {model} are invalid; see the gateway's log"
    return ProviderFailedError(message, code="provider_misconfigured")


def _unwrap_error_body(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Google's
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def _infer_status(error: dict[str, Any]) -> int:
    for name in ("httpCode", "code", "status", "type"):
        value = error.get(name)
        if isinstance(value, int) and 400 <= value < 600:
            return value
        if isinstance(value, str) and value in _STATUS_BY_ERROR_TYPE:
            return _STATUS_BY_ERROR_TYPE[value]
    return 502


def _redact_key(key: str, text: str) -> str:
    """Redact every word that contains part of `key`, to cover truncated or escaped copies."""
    fragment_length = min(len(key), _KEY_FRAGMENT_LENGTH)
    key_fragments = {
        key[offset : offset + fragment_length]
        for offset in range(len(key) - fragment_length + 1)
        if fragment_length > _MAX_PLACEHOLDER_KEY_LENGTH
    }

    def leaks_key(word: str) -> bool:
        return "***" in word or any(
            word[offset : offset + fragment_length] in key_fragments for offset in range(len(word))
        )

    words = text[:_MAX_MESSAGE_LENGTH].split()
    return escape_unprintable(" ".join("[hidden]" if leaks_key(word) else word for word in words))
