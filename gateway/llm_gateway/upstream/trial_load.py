"""Loads a new version of a pooled service's model on one replica, before it gets requests."""

import asyncio

import aiohttp

from llm_core.contracts.model_pool import (
    DESCRIPTOR_HEADER,
    LOAD_FAILED_CODE,
    LOAD_PATH,
    get_model_key,
)
from llm_core.contracts.pool_routes import LoadResult, ModelVersion
from llm_gateway.upstream.errors import parse_error_response
from llm_gateway.upstream.model_states import ModelStateTracker
from llm_gateway.upstream.replica import Replica, UpstreamCall

_RETRY_DELAY_SECONDS = 0.25
_MAX_DISCONNECTS = 2  # limits the damage from a model that crashes replicas
_DISCONNECT_MESSAGE = (
    f"{_MAX_DISCONNECTS} pods stopped responding while they loaded it; check the pool's "
    "status.lastFailure and its memory limit"
)


async def run_trial_load(tracker: ModelStateTracker, candidate: ModelVersion) -> LoadResult:
    """Return whether `candidate` loads. The trial counts as demand, so it wakes an idle pool."""
    pool, model_key, disconnect_count = tracker.pool, get_model_key(candidate.descriptor), 0
    pool.start_request()
    try:
        while disconnect_count < _MAX_DISCONNECTS:
            if pool.ready_replicas:
                replica = tracker.select_replicas(model_key, pool.ready_replicas)[0]
                try:
                    if result := await _request_load(replica, candidate):
                        return result
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                    pass  # the replica did not receive the request
                except (aiohttp.ClientError, OSError):
                    await replica.probe(only_if_ready=True)
                    disconnect_count += not replica.is_ready
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
    finally:
        pool.finish_request()
    return LoadResult(candidate.version, _DISCONNECT_MESSAGE)


async def _request_load(replica: Replica, candidate: ModelVersion) -> LoadResult | None:
    """Return the result, or None if the replica cannot take the request now."""
    call = UpstreamCall()
    pending_response = replica.session.post(
        replica.build_url(LOAD_PATH),
        headers={DESCRIPTOR_HEADER: candidate.descriptor, **replica.credentials},
        allow_redirects=False,
    )
    replica.active_calls.add(call)
    try:
        async with await call.wait_for_response(pending_response) as response:
            if response.status == 200:
                return LoadResult(candidate.version)
            error = await parse_error_response(response)
    finally:
        replica.active_calls.discard(call)
    if error.is_retryable and error.code != LOAD_FAILED_CODE:
        return None
    return LoadResult(candidate.version, str(error))
