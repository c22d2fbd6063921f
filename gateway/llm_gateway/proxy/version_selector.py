"""Selects the version for each attempt of one request during a canary, and records the outcomes."""

from llm_core.contracts.canary import VERSION_HEADER
from llm_core.errors import CannotResumeError, RequestError, TooManyRequestsError, UnavailableError
from llm_core.telemetry.record import get_request_record
from llm_gateway.proxy.conversation_hash import compute_percentile
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.proxy.request import InferenceRequest
from llm_gateway.proxy.response_parser import ResponseParser
from llm_gateway.proxy.retry import FailureHistory
from llm_gateway.upstream.canary import CanarySplit, Version
from llm_gateway.upstream.errors import is_replica_failure, is_retryable
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.replica import Replica
from llm_gateway.upstream.version_statistics import LatencySample, Outcome


class VersionSelector:
    def __init__(
        self,
        pool: ReplicaPool,
        split: CanarySplit,
        request: InferenceRequest,
        metrics: GatewayMetrics,
    ) -> None:
        self._pool, self._split, self._request, self._metrics = pool, split, request, metrics
        pinned_name = request.headers.get(VERSION_HEADER)
        self._is_pinned = bool(pinned_name)
        self._ranked_versions = (
            (split.find_version(pinned_name),)
            if pinned_name
            else split.rank_versions(compute_percentile(request.body, split.canary.name))
        )
        self.version = self._ranked_versions[0]  # of the last attempt, or of the error raised
        self._histories = {version: FailureHistory() for version in self._ranked_versions}
        self._outcomes: dict[Version, Outcome] = {}  # each version's first
        self._awaited_replica: Replica | None = None
        self._is_served = False
        self._dispatched_at_ms: float | None = None  # set if the latency is the version's own

    def select_replicas(self, *, is_resuming: bool) -> list[Replica]:
        """Set `version`, and return its replicas for the next attempt. Raise if none is left."""
        for version in self._order_versions(is_resuming):
            if candidates := self._get_candidate_replicas(version):
                self.version = version
                return candidates
            if not is_resuming:
                self._outcomes.setdefault(version, Outcome.UNAVAILABLE)
        for version, history in self._histories.items():
            if history.errors:
                self.version = version
                raise history.errors[-1]
        raise UnavailableError(
            f"version {self.version.name} of {self._pool.name} has no ready replica",
            code="no_ready_replica",
        )

    @property
    def has_alternative(self) -> bool:
        """Whether a version is left for a request that the last one rejected."""
        return any(map(self._get_candidate_replicas, self._order_versions(is_resuming=False)))

    def record_dispatch(self, replica: Replica) -> None:
        record = get_request_record()
        record.version = self.version.name
        self._awaited_replica = None if self._is_served else replica
        is_comparable = not (self._outcomes or replica.is_paused) and self.version.is_loaded(
            replica
        )
        self._dispatched_at_ms = record.get_elapsed_ms() if is_comparable else None

    def record_response(self, status: int) -> None:
        """Record the start of a response. Only a passthrough request's has an error `status`."""
        self._awaited_replica, self._is_served = None, status < 400
        if not self._is_served:
            self._outcomes.setdefault(self.version, _classify_status(status))

    def record_failure(self, replica: Replica, error: RequestError) -> None:
        self._awaited_replica, self._dispatched_at_ms = None, None
        self._histories[self.version].record_failure(replica, error)
        if error.code != CannotResumeError.code:  # that only means that the fingerprints differ
            self._outcomes.setdefault(self.version, _classify_status(error.status))

    def finish(self, parser: ResponseParser | None) -> None:
        """Add the request to the metrics, and to the statistics unless the client chose a version.

        `parser` is the response's, if it started.
        """
        if self._awaited_replica and not self._awaited_replica.is_paused:
            # A version that hangs has no other symptom.
            self._outcomes.setdefault(self.version, Outcome.UNAVAILABLE)
        elif parser and self._is_served and parser.has_error_event:
            self._outcomes.setdefault(self.version, Outcome.ERROR)
        elif parser and self._is_served and not self._histories[self.version].errors:
            self._outcomes.setdefault(self.version, Outcome.SUCCESS)
            if sample := self._measure_latency(parser):
                self._metrics.record_version_latency(self._pool.name, self.version.name, sample)
                if not self._is_pinned:
                    self.version.statistics.record_latency(sample)
        for version, outcome in self._outcomes.items():
            is_wrong_rejection = outcome is Outcome.REJECTED and self._is_served
            final_outcome = Outcome.ERROR if is_wrong_rejection else outcome
            self._metrics.record_version_outcome(self._pool.name, version.name, final_outcome)
            if not self._is_pinned:
                version.statistics.record_outcome(final_outcome)

    def _order_versions(self, is_resuming: bool) -> list[Version]:
        split, versions = self._split, list(self._ranked_versions)
        if is_resuming:
            # The runtime resumes another version's stream only if the fingerprint is the same.
            # On a model pool, any replica can load the stream's own version.
            return [self.version] + [
                version
                for version in versions
                if version is not self.version and not version.model_headers
            ]
        has_stable_replica = split.stable.filter_replicas(self._pool.ready_replicas)
        if not (split.route.weight or self._is_pinned) and has_stable_replica:
            return [split.stable]
        # A request may crash only two replicas, so the second attempt uses the other version.
        return sorted(
            versions,
            key=lambda version: any(map(is_replica_failure, self._histories[version].errors)),
        )

    def _get_candidate_replicas(self, version: Version) -> list[Replica]:
        history = self._histories[version]
        if not all(map(is_retryable, history.errors)):
            return []
        return history.get_candidate_replicas(version.filter_replicas(self._pool.ready_replicas))

    def _measure_latency(self, parser: ResponseParser) -> LatencySample | None:
        if (dispatched_at_ms := self._dispatched_at_ms) is None:
            return None
        # Estimated, because the versions' tokenizers and chat templates may differ.
        prompt_tokens = self._request.estimated_prompt_tokens
        usage, record = parser.usage or parser.estimate_usage(prompt_tokens), get_request_record()
        first_token_ms = record.first_token_ms
        return LatencySample(
            prompt_tokens,
            usage.completion_tokens or 0,
            None if first_token_ms is None else (first_token_ms - dispatched_at_ms) / 1000,
            (record.get_elapsed_ms() - dispatched_at_ms) / 1000,
        )


def _classify_status(status: int) -> Outcome:
    if status == TooManyRequestsError.status:
        return Outcome.UNAVAILABLE
    return Outcome.ERROR if status >= 500 else Outcome.REJECTED
