"""The operator's exception types."""

from http import HTTPStatus

from llm_core.errors import LLMServiceError

# Returned with status 500: an unknown field in server-side apply, and an unreachable webhook.
_REJECTION_MESSAGES_WITH_500 = ("failed to create typed patch object", "failed calling webhook")


class SpecError(LLMServiceError):
    """The spec passes schema validation but is invalid for this installation."""


class ClusterError(LLMServiceError):
    """The API server is unreachable or unusable."""


class ApiError(ClusterError):
    """The API server returned an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_rejection(self) -> bool:
        """Whether validation, admission or a quota rejected the request, so a retry would fail."""
        rejection_statuses = (
            HTTPStatus.BAD_REQUEST,
            HTTPStatus.FORBIDDEN,
            HTTPStatus.UNPROCESSABLE_ENTITY,
        )
        return self.status in rejection_statuses or any(
            text in str(self) for text in _REJECTION_MESSAGES_WITH_500
        )

    @property
    def is_conflict(self) -> bool:
        """Whether the resourceVersion is stale or the name already exists."""
        return self.status == HTTPStatus.CONFLICT
