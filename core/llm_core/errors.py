"""The project's exception hierarchy, and helpers that format error messages.

Each message states what is wrong and what to change.
"""

import difflib
from collections.abc import Iterable


class LLMServiceError(Exception):
    """A problem that the user can fix. Commands print it as one line, with no traceback."""


class SettingError(LLMServiceError):
    """A flag, an environment variable or a settings file has an invalid value."""


class ModelError(LLMServiceError):
    """The model directory is missing, incomplete, or cannot be loaded."""


class ModelUnavailableError(LLMServiceError):
    """The model could not be accessed, so it is not known to be invalid."""


class RequestError(LLMServiceError):
    """A client's request cannot be served. `param` names the invalid field, if any."""

    status = 400
    code: str | None = None

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.param = param
        self.code = code or self.code


class EngineError(LLMServiceError):
    """The engine cannot start, or has stopped working."""


class UnauthorizedError(RequestError):
    status = 401
    code = "invalid_api_key"


class NotFoundError(RequestError):
    status = 404


class ModelNotFoundError(NotFoundError):
    code = "model_not_found"

    def __init__(self, message: str) -> None:
        super().__init__(message, param="model")


class CannotResumeError(RequestError):
    status = 409
    code = "cannot_resume"


class RequestTooLargeError(RequestError):
    status = 413
    code = "request_too_large"


class TooManyRequestsError(RequestError):
    status = 429
    code = "waiting_line_full"


class UnavailableError(RequestError):
    """The request is valid, but this server cannot serve it now. Another replica may."""

    status = 503
    code = "unavailable"


class GenerationFailedError(UnavailableError):
    """The server accepted the request and then failed, so the request may be the cause."""

    code = "reply_failed"


def summarize_exception(error: BaseException) -> str:
    """Return the first line of a library's error. The rest is advice that does not apply here."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return " (did you mean ...?)" with the `candidates` closest to `word`, or else ""."""
    matches = difflib.get_close_matches(word, list(candidates), n=3, cutoff=0.75)
    return f" (did you mean {' or '.join(matches)}?)" if matches else ""


def escape_unprintable(text: str) -> str:
    """Collapse `text` to one line, and escape control characters and lone surrogates.

    Text from files and clusters is then safe to print on a terminal and to encode as UTF-8.
    """
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in " ".join(text.split())
    )
