"""Makes several gateway processes enforce one set of limits.

Each process keeps a full copy of every key's token buckets, and charges its peers' usage to them.
A sync is one HTTP exchange with each peer, in which both sides send their cumulative usage, so a
lost or repeated message does no harm. It runs every second, and on demand: a process admits
requests without a sync only up to its share of a key's remaining quota. A key that is far from
its limits therefore never waits for the network.
"""

import asyncio
import contextlib
import hmac
import itertools
import logging
import math
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import msgspec

from llm_core.errors import RequestError, UnauthorizedError, UnavailableError
from llm_core.http import asgi
from llm_core.http.asgi import Receive, Scope, Send
from llm_core.http.client import read_json_response
from llm_gateway.access.rate_limit import KeyUsage, RateLimiter, RateLimitPolicy
from llm_gateway.upstream.overload import limit_time_excluding_lag

log = logging.getLogger(__name__)

TOKEN_HEADER = "x-llmservice-peer-token"

_SYNC_INTERVAL_SECONDS = 1
_MIN_SYNC_GAP_SECONDS = 0.01  # bounds the CPU time that a key at its limit can cause
_SYNC_TIMEOUT_SECONDS = 0.5
# Usage over a longer gap was covered by the refill meanwhile, and must not be charged at once.
_MAX_REPORT_AGE_SECONDS = 10


class PeerEndpoint(NamedTuple):
    """A peer's URL and tokens. Tokens are per pod, so a pod that reuses the IP gains nothing."""

    url: str
    request_token: str  # what the pod requires of callers
    response_token: str  # what callers require of the pod


class UsageReport(msgspec.Struct):
    pod: str
    process_id: str  # a restarted container counts from zero again
    sequence: int
    usage: dict[str, KeyUsage] | None  # by key name; None only asks for the recipient's


@dataclass
class _Peer:
    endpoint: PeerEndpoint
    is_reachable: bool = True
    is_new: bool = True  # no exchange has ended yet
    exchange: asyncio.Task[None] | None = None
    report: UsageReport | None = None
    reported_at: float = -math.inf


class SharedLimits:
    """The rate limiters of all keys. Without peers, they count only this process's usage."""

    def __init__(
        self,
        policy: RateLimitPolicy,
        pod_name: str,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._policy = policy
        self._limiters: dict[str, RateLimiter] = {}
        self._pod_name, self._session, self._tasks = pod_name, session, tasks
        self._process_id, self._sequence = uuid.uuid4().hex, itertools.count()
        self._own_endpoint: PeerEndpoint | None = None
        self._peers: dict[str, _Peer] = {}
        self._reachable_count, self._has_new_peer = 0, False
        self._sync_requested, self._next_sync_done = asyncio.Event(), asyncio.Event()
        self._body_reader = asgi.RequestBodyReader(UnavailableError)

    async def acquire(self, key: str, estimated_tokens: int) -> RateLimiter:
        """Charge a request to `key`, or raise TooManyRequestsError.

        The caller must call `release` on the returned limiter.
        """
        limiter = self._get_limiter(key)
        # A peer's request may have ended since its last report.
        if self._has_new_peer or limiter.is_blocked_by_peers():
            await self.sync()
        while limiter.has_used_share(self._reachable_count):
            limiter.check_limits()
            await self.sync()
        limiter.acquire(estimated_tokens)
        if limiter.has_used_share(self._reachable_count):
            self._sync_requested.set()
        return limiter

    def set_policy(self, policy: RateLimitPolicy) -> None:
        """Replace the policy. Only the keys whose limits change count from zero again."""
        self._limiters = {
            key: limiter
            for key, limiter in self._limiters.items()
            if policy.resolve_limits(key) == self._policy.resolve_limits(key)
        }
        self._policy = policy
        self._process_id = uuid.uuid4().hex

    def set_endpoints(self, endpoints: Mapping[str, PeerEndpoint]) -> None:
        """Set the peers from the Service's endpoints, by pod name.

        If this pod is not among them, the Service still selects model pods, which are not peers.
        """
        self._own_endpoint = endpoints.get(self._pod_name)
        pod_names = endpoints.keys() - {self._pod_name} if self._own_endpoint else set()
        for pod_name in self._peers.keys() - pod_names:
            del self._peers[pod_name]
            self._clear_running_requests(pod_name)
        for pod_name in pod_names:
            endpoint = endpoints[pod_name]
            self._peers.setdefault(pod_name, _Peer(endpoint)).endpoint = endpoint
        self._count_peers()
        self._sync_requested.set()

    async def sync(self) -> None:
        """Wait for a sync that starts after this call."""
        if self._peers:
            self._sync_requested.set()
            await self._next_sync_done.wait()

    async def run_sync_loop(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SYNC_INTERVAL_SECONDS):
                    await self._sync_requested.wait()
            self._sync_requested.clear()
            sync_done, self._next_sync_done = self._next_sync_done, asyncio.Event()
            await self._sync_with_peers()
            sync_done.set()
            await asyncio.sleep(_MIN_SYNC_GAP_SECONDS)

    async def serve_peer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle a peer's usage report. This is the ASGI app of the peer port."""
        endpoint = self._own_endpoint
        token = dict(scope["headers"]).get(TOKEN_HEADER.encode(), b"")
        try:
            if not (endpoint and hmac.compare_digest(token, endpoint.request_token.encode())):
                raise UnauthorizedError("this port accepts only the gateway's own pods")
            body = await self._body_reader.read(scope, receive)
        except RequestError as error:
            await asgi.send_error(send, error)
            return
        except asgi.ClientDisconnectedError:
            return
        self._body_reader.release(body)
        self._apply_report(msgspec.json.decode(body, type=UsageReport))
        headers = [
            asgi.JSON_CONTENT_TYPE,
            (TOKEN_HEADER.encode(), endpoint.response_token.encode()),
        ]
        await asgi.send_response(send, 200, headers, self._encode_report(self._get_usage()))

    async def _sync_with_peers(self) -> None:
        """Exchange usage with reachable peers, and probe the others in the background.

        A probe carries no usage, because the address may now belong to another pod.
        """
        usage = self._get_usage()
        report, probe = self._encode_report(usage), self._encode_report(None)
        exchanges = []
        for pod_name, peer in self._peers.items():
            if peer.is_reachable:
                exchanges.append(self._exchange_reports(pod_name, peer, report))
            elif not peer.exchange or peer.exchange.done():
                peer.exchange = self._tasks.create_task(
                    self._exchange_reports(pod_name, peer, probe)
                )
        await asyncio.gather(*exchanges)
        for key, synced in usage.items():
            self._get_limiter(key).mark_synced(synced)

    async def _exchange_reports(self, pod_name: str, peer: _Peer, body: bytes) -> None:
        url, request_token, response_token = peer.endpoint
        try:
            async with (
                limit_time_excluding_lag(_SYNC_TIMEOUT_SECONDS),
                self._session.post(
                    url, data=body, headers={TOKEN_HEADER: request_token}, allow_redirects=False
                ) as response,
            ):
                token = response.headers.get(TOKEN_HEADER, "").encode(errors="replace")
                if not hmac.compare_digest(token, response_token.encode()):
                    raise ValueError(f"status {response.status} without a valid token")
                self._apply_report(
                    await read_json_response(response, UsageReport, asgi.MAX_BODY_BYTES)
                )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if peer.is_reachable:
                log.warning(
                    "Cannot share limits with %s at %s: %s", pod_name, url, str(error) or "timeout"
                )
            peer.is_reachable = False
            self._clear_running_requests(pod_name)
        else:
            if peer.is_new or not peer.is_reachable:
                log.info("Sharing limits with %s", pod_name)
            peer.is_reachable = True
        peer.is_new = False
        self._count_peers()

    def _apply_report(self, report: UsageReport) -> None:
        if not (peer := self._peers.get(report.pod)) or report.usage is None:
            return
        now, last_report = time.monotonic(), peer.report
        baseline = None
        if last_report and last_report.process_id == report.process_id:
            if report.sequence <= last_report.sequence:
                return
            if now - peer.reported_at < _MAX_REPORT_AGE_SECONDS:
                baseline = last_report.usage
        else:
            self._clear_running_requests(report.pod)
        peer.report, peer.reported_at = report, now
        for key, usage in report.usage.items():
            limiter = self._get_limiter(key)
            limiter.running_by_peer[report.pod] = usage.running_count
            if baseline is None:
                limiter.adopt_levels(usage)
            else:
                limiter.charge_peer_usage(usage, baseline.get(key, KeyUsage()))

    def _get_limiter(self, key: str) -> RateLimiter:
        if key not in self._limiters:
            self._limiters[key] = RateLimiter(self._policy.resolve_limits(key))
        return self._limiters[key]

    def _get_usage(self) -> dict[str, KeyUsage]:
        return {key: limiter.get_usage() for key, limiter in self._limiters.items()}

    def _encode_report(self, usage: dict[str, KeyUsage] | None) -> bytes:
        report = UsageReport(self._pod_name, self._process_id, next(self._sequence), usage)
        return msgspec.json.encode(report)

    def _clear_running_requests(self, pod_name: str) -> None:
        for limiter in self._limiters.values():
            limiter.running_by_peer.pop(pod_name, None)

    def _count_peers(self) -> None:
        self._reachable_count = sum(peer.is_reachable for peer in self._peers.values())
        self._has_new_peer = any(peer.is_new for peer in self._peers.values())
