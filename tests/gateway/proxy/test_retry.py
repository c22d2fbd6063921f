"""The limits on a request's attempts after a pooled model's files were overwritten."""

from unittest.mock import Mock

from llm_core.contracts.model_pool import LOAD_FAILED_CODE
from llm_gateway.proxy.retry import FailureHistory
from llm_gateway.upstream.errors import UpstreamStatusError

MISMATCH = "the model files changed: their fingerprint is bb"


def record_rejections(replicas, message):
    history = FailureHistory()
    for replica in replicas:
        error = UpstreamStatusError(message, code=LOAD_FAILED_CODE)
        error.status = 503
        history.record_failure(replica, error)
    return history


def test_request_reaches_the_only_replica_that_has_the_overwritten_version():
    replicas = [Mock() for _ in range(6)]
    history = record_rejections(replicas[:-1], MISMATCH)
    assert history.get_candidate_replicas(replicas) == replicas[-1:]
    assert history.needs_new_version

    busy_error = UpstreamStatusError("the queue is full")
    busy_error.status = 429
    history.record_failure(replicas[-1], busy_error)
    assert not history.needs_new_version


def test_other_load_failure_ends_the_attempts():
    replicas = [Mock() for _ in range(6)]
    history = record_rejections(replicas[:3], "it is corrupt")
    assert not history.get_candidate_replicas(replicas)
    assert not history.needs_new_version
