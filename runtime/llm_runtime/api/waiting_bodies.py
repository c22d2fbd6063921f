"""Keeps one model's waiting requests from filling the body memory that all models share."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from llm_core.errors import TooManyRequestsError
from llm_core.http.asgi import MAX_BODY_BYTES
from llm_runtime.model.provider import ModelSelector

MAX_BYTES_PER_MODEL = 4 * MAX_BODY_BYTES  # half of what `RequestBodyReader` gives large bodies


class WaitingBodyLimit:
    def __init__(self) -> None:
        self._bytes_by_model = Counter[ModelSelector]()

    @contextlib.contextmanager
    def reserve_bytes(self, selector: ModelSelector, size: int) -> Iterator[None]:
        if self._bytes_by_model[selector] + size > MAX_BYTES_PER_MODEL:
            raise TooManyRequestsError(
                "too many large requests are waiting for this model to load "
                f"(limit {MAX_BYTES_PER_MODEL >> 20} MiB); try again shortly"
            )
        self._bytes_by_model[selector] += size
        try:
            yield
        finally:
            self._bytes_by_model[selector] -= size
            if not self._bytes_by_model[selector]:
                del self._bytes_by_model[selector]
