"""Errors for optional dependencies, which the base install omits."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm_core.errors import LLMServiceError


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError into an error that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise LLMServiceError(
            f"{error.name} is not installed; install this package's {extra} extra"
        ) from None
