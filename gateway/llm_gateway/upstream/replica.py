"""One upstream server: its health checks and its in-flight calls."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
import msgspec
from yarl import URL

from llm_core.balancing import RemotePrefixMatch, Target
from llm_core.contracts import container, prefix_query
from llm_core.contracts.cache_scope import VARY_HEADER
from llm_core.contracts.stream_resume import FINGERPRINT_HEADER
from llm_gateway.upstream.errors import parse_error_response
from llm_gateway.upstream.overload import (
    LoopStopwatch,
    is_local_resource_error,
    limit_time_excluding_lag,
)

log = logging.getLogger(__name__)

_PROBE_TIMEOUT_SECONDS = 3
_PREFIX_QUERY_TIMEOUT_SECONDS = 0.25
_READY_PROBE_INTERVAL_SECONDS, _UNHEALTHY_PROBE_INTERVAL_SECONDS = 1.0, 0.25
_UNRESPONSIVE_TIMEOUT_SECONDS = 10  # with neither a probe response nor response data
_MAX_EJECTION_SECONDS = 30


class UpstreamCall:
    """One in-flight request to a replica, which the health check can abort."""

    def __init__(self) -> None:
        self.is_blocked_on_client = False
        self.is_aborted = False
        self._cancel_scope = asyncio.timeout(None)
        self._response: aiohttp.ClientResponse | None = None

    async def wait_for_response(
        self, pending_response: Awaitable[aiohttp.ClientResponse]
    ) -> aiohttp.ClientResponse:
        async with self._cancel_scope:
            self._response = await pending_response
        return self._response

    def abort(self) -> None:
        """Fail the wait for the replica. Never interrupts a client write, which would lose data."""
        if self._response:
            self._response.close()
        elif not self.is_aborted:
            self._cancel_scope.reschedule(0)
        self.is_aborted = True


class Replica(Target):
    def __init__(
        self,
        url: str,
        session: aiohttp.ClientSession,
        stall_timeout: float,
        probe_headers: Mapping[str, str],
        on_change: Callable[[], None],
        credentials: Mapping[str, str] = {},
    ) -> None:
        super().__init__(url)
        self.host = URL(url).host
        self.session = session
        self.credentials = credentials  # headers for every request but probes
        self.is_ready = False
        self.is_removed = False
        self.is_paused = False  # if so, it holds new requests until its engine has restarted
        self.fingerprint: str | None = None  # only the llmservice runtime reports one
        self.cache_vary = ""  # its VARY_HEADER; empty if all callers share its cache
        self.health_check_task: asyncio.Task[None] | None = None
        self.ejection_count = 0
        self.active_calls: set[UpstreamCall] = set()
        self.has_sent_data = False  # set by calls; cheaper than reading a clock per chunk
        self._stall_timeout = stall_timeout
        self._probe_headers = probe_headers
        self._on_change = on_change
        self._probe_lock = asyncio.Lock()
        self._stopwatch = LoopStopwatch()
        self._last_data_at = self._last_probe_response_at = self._stopwatch.elapsed_seconds
        self._ejected_until = time.monotonic()

    def build_url(self, path: str) -> URL:
        return URL(self.name + path)  # yarl caches recently parsed URLs

    async def fetch(
        self,
        path: str,
        headers: Mapping[str, str],
        timeout_seconds: float,
        *,
        raise_auth_errors: bool = False,
    ) -> bytes:
        """GET `path` and return the body, or b"" after an error or a timeout."""
        try:
            async with self.session.get(
                self.build_url(path),
                headers={**headers, **self.credentials},
                timeout=aiohttp.ClientTimeout(total=timeout_seconds),
                allow_redirects=False,
            ) as response:
                if raise_auth_errors and response.status in (401, 403):
                    raise await parse_error_response(response)
                return await response.read() if response.status == 200 else b""
        except (aiohttp.ClientError, OSError, ValueError):
            return b""

    async def query_prefix_match(self, headers: Mapping[str, str]) -> RemotePrefixMatch | None:
        """Query the runtime's match for the prefix hashes in `headers`. Return None on failure."""
        own_in_flight_count = self.in_flight_count
        body = await self.fetch(prefix_query.PATH, headers, _PREFIX_QUERY_TIMEOUT_SECONDS)
        try:
            prefix_match = msgspec.json.decode(body, type=prefix_query.PrefixMatchResponse)
        except ValueError:
            return None
        return RemotePrefixMatch(
            prefix_match.block_count, max(0, prefix_match.in_flight_count - own_in_flight_count)
        )

    async def run_health_checks(self, is_needed: Callable[[], bool]) -> None:
        """Probe until the replica is removed or no longer needed, and has no active calls."""
        self._last_data_at = self._stopwatch.elapsed_seconds
        with self._stopwatch:
            while self.active_calls or (is_needed() and not self.is_removed):
                await self.probe()
                self._abort_stalled_calls()
                await asyncio.sleep(
                    _READY_PROBE_INTERVAL_SECONDS
                    if self.is_ready
                    else _UNHEALTHY_PROBE_INTERVAL_SECONDS
                )

    async def probe(self, *, only_if_ready: bool = False) -> None:
        async with self._probe_lock:
            if only_if_ready and not self.is_ready:
                return
            if failure := await self._get_probe_failure():
                self.mark_unhealthy(failure)
            elif not self.is_ready and time.monotonic() >= self._ejected_until:
                log.info("%s is ready", self.name)
                self.is_ready = True
                self._on_change()

    def mark_unhealthy(self, reason: str) -> None:
        """Eject the replica until it passes a probe. Its in-flight requests continue."""
        if self.is_ready or not self.ejection_count:
            log.warning("Ejected %s: it %s", self.name, reason)
            self.is_ready = False
            self.ejection_count += 1
            self._on_change()

    async def _get_probe_failure(self) -> str | None:
        self._record_activity()
        try:
            # vLLM's server has only the liveness path. A server with neither counts as ready.
            for path in (container.READINESS_PATH, container.LIVENESS_PATH):
                async with (
                    limit_time_excluding_lag(_PROBE_TIMEOUT_SECONDS),
                    self.session.get(
                        self.build_url(path), headers=self._probe_headers, allow_redirects=False
                    ) as response,
                ):
                    self._last_probe_response_at = self._stopwatch.elapsed_seconds
                if response.status >= 500:
                    return f"returns status {response.status} for {path}"
                if response.ok:
                    self.fingerprint = response.headers.get(FINGERPRINT_HEADER)
                    self.cache_vary = response.headers.get(VARY_HEADER, "")
                    self.is_paused = container.PAUSED_HEADER in response.headers
                    break
        except (aiohttp.ClientError, OSError) as error:
            if is_local_resource_error(error):
                # The probe was not sent, so the replica keeps its state and its requests.
                self._last_probe_response_at = self._stopwatch.elapsed_seconds
                return None if self.is_ready else f"cannot be probed ({error})"
            if isinstance(error, TimeoutError) and self.is_ready and self.has_sent_data:
                return None  # it is sending responses, and the probe is queued behind a burst
            if isinstance(error.__cause__, ConnectionRefusedError):
                # A draining server closes its port while it finishes its responses.
                self._last_probe_response_at = self._stopwatch.elapsed_seconds
                return "refuses connections"
            return f"does not respond ({type(error).__name__})"
        return None

    def _record_activity(self) -> None:
        if self.has_sent_data or all(call.is_blocked_on_client for call in self.active_calls):
            self.has_sent_data, self._last_data_at = False, self._stopwatch.elapsed_seconds

    def _abort_stalled_calls(self) -> None:
        self._record_activity()
        now = self._stopwatch.elapsed_seconds
        if now - self._last_data_at > self._stall_timeout:
            # Probes do not detect a stall or its end, so eject the replica for a fixed time.
            self._ejected_until = time.monotonic() + min(self._stall_timeout, _MAX_EJECTION_SECONDS)
            self.mark_unhealthy(
                f"has in-flight requests but sent nothing for {self._stall_timeout:g} s"
            )
        elif (
            now - max(self._last_data_at, self._last_probe_response_at)
            <= _UNRESPONSIVE_TIMEOUT_SECONDS
        ):
            return
        for call in self.active_calls:
            call.abort()
