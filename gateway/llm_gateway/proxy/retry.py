"""A request's failed attempts, and the limits on them. RequestForwarder runs the retry loop."""

from llm_core.errors import CannotResumeError, RequestError, TooManyRequestsError
from llm_gateway.upstream.errors import UpstreamStatusError, is_files_mismatch, is_replica_failure
from llm_gateway.upstream.replica import Replica

_MAX_REPLICA_FAILURES = 2  # limits the damage from a request that crashes replicas
_MAX_REJECTING_REPLICAS = 3  # healthy replicas that respond with a retryable error
_EXTRA_ATTEMPTS = 8  # beyond one per replica, for replicas that are ejected and readmitted


class FailureHistory:
    def __init__(self) -> None:
        self.errors: list[RequestError] = []
        self._tried_replicas: set[Replica] = set()
        # Each replica's last error response, and its ejection_count at that time.
        self._rejections: dict[Replica, tuple[int, RequestError]] = {}

    def record_failure(self, replica: Replica, error: RequestError) -> None:
        self.errors.append(error)
        self._tried_replicas.add(replica)
        if isinstance(error, UpstreamStatusError):
            self._rejections[replica] = replica.ejection_count, error

    @property
    def is_retry_limit_reached(self) -> bool:
        return (
            sum(map(is_replica_failure, self.errors)) >= _MAX_REPLICA_FAILURES
            or len(self.errors) > len(self._tried_replicas) + _EXTRA_ATTEMPTS
        )

    @property
    def needs_new_version(self) -> bool:
        """Whether the model's files were overwritten, and no replica was busy with it or crashed.

        A new version resets the history, which must not lift `_MAX_REPLICA_FAILURES`.
        """
        is_loaded = any(
            error.status == TooManyRequestsError.status or is_replica_failure(error)
            for error in self.errors
        )
        return not is_loaded and any(map(is_files_mismatch, self.errors))

    def get_candidate_replicas(self, ready_replicas: list[Replica]) -> list[Replica]:
        """Return the replicas for the next attempt, preferring untried ones.

        The result is empty if all of `ready_replicas`, or too many, have rejected the request.
        """
        if not self.errors:
            return ready_replicas
        rejections = self._get_active_rejections()
        # During a rollout, many replicas may be unable to resume a stream that another one can.
        # After files are overwritten, only the replicas that have the model loaded can serve it.
        rejection_count = sum(
            error.status != CannotResumeError.status and not is_files_mismatch(error)
            for error in rejections.values()
        )
        if rejection_count >= _MAX_REJECTING_REPLICAS:
            return []
        candidates = [replica for replica in ready_replicas if replica not in rejections]
        untried = [replica for replica in candidates if replica not in self._tried_replicas]
        return untried or candidates

    def get_last_rejection(self) -> RequestError:
        return [*self._get_active_rejections().values()][-1]

    def _get_active_rejections(self) -> dict[Replica, RequestError]:
        """Omit replicas that were ejected since: they were draining, or have been replaced."""
        return {
            replica: error
            for replica, (ejection_count, error) in self._rejections.items()
            if replica.ejection_count == ejection_count
        }
