"""The replicas of one service: load balancing, queueing and demand."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import aiohttp

from llm_core.balancing import Balancer, InFlightRequest, PromptHashes
from llm_core.contracts.cache_scope import compute_request_scope
from llm_core.errors import ModelNotFoundError, UnavailableError
from llm_gateway.hosted import HostedModel
from llm_gateway.upstream.canary import CanarySplit
from llm_gateway.upstream.replica import Replica
from llm_gateway.upstream.request_queue import PendingRequestQueue, QueueLimits

_DOWN_CHECK_INTERVAL_SECONDS = 1  # several probes of an unhealthy replica


class ReplicaPool:
    """Discovery calls `set_replicas`, and the autoscaler's reporter reads `demand`."""

    is_trusted = True

    def __init__(
        self,
        name: str,
        queue_limits: QueueLimits,
        stall_timeout: float,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.name = name
        self.upstream_model: str | None = name  # the `model` to send; None selects the default
        self.probe_headers: Mapping[str, str] = {}
        self.credentials: Mapping[str, str] = {}  # headers that only its own replicas get
        self.model_headers: Mapping[str, str] = {}  # select the model on a model pool's replicas
        self.adapter_names: frozenset[str] = frozenset()  # of a router's own service
        self.route_generation = 0  # incremented by each change to a pooled service's route
        self.can_get_new_version = False  # for a pooled service, unless its last version failed
        self.change_listeners: set[Callable[[], None]] = set()  # of `ready_replicas`
        self.settings = queue_limits, stall_timeout, session, tasks
        self.demand = 0  # requests in flight or queued, including those at the fallback
        self.total_request_count = 0
        self.no_replica_event = asyncio.Event()  # set by each request that finds no ready replica
        self.scales_from_zero = False  # whether an autoscaler receives `demand`
        self.has_failed_pod = False  # set by discovery, which omits such a pod from `replicas`
        self.replicas: dict[str, Replica] = {}
        self.ready_replicas: list[Replica] = []
        self.request_queue = PendingRequestQueue(name, queue_limits)
        self.canary: CanarySplit | None = None
        self.fallback: ReplicaPool | None = None
        self.forwards_key_to_fallback = False
        self.cache_vary = ""
        self.get_hosted_fallback: Callable[[], HostedModel | None] = lambda: None
        self._balancer = Balancer()
        self._primary_pools: list[ReplicaPool] = []
        self._stall_timeout = stall_timeout
        self._session = session
        self._tasks = tasks

    @property
    def is_down(self) -> bool:
        """Whether no replica is ready, for a reason other than scaling to or from zero."""
        return not self.ready_replicas and (
            not self.scales_from_zero
            or self.has_failed_pod
            or any(replica.ejection_count for replica in self.replicas.values())
        )

    async def wait_in_queue(self, size_bytes: int, deadline: float, *, fails_fast: bool) -> None:
        """Wait for a change in the ready replicas. The caller must check them again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DOWN_CHECK_INTERVAL_SECONDS if fails_fast else None):
                await self.request_queue.wait(size_bytes, deadline)
                return
        if self.is_down:
            raise UnavailableError(f"{self.name} has no working replica", code="model_down")

    def set_fallback(self, fallback: "ReplicaPool", *, forwards_key: bool) -> None:
        self.fallback = fallback
        self.forwards_key_to_fallback = forwards_key
        fallback._primary_pools.append(self)

    def set_replicas(self, urls: Collection[str]) -> None:
        """Replace the set of replicas.

        A new replica receives requests once it passes a probe. A removed one finishes its in-flight
        requests.
        """
        for url in self.replicas.keys() - urls:
            self.replicas.pop(url).is_removed = True
        for url in urls:
            if url not in self.replicas:
                replica = Replica(
                    url,
                    self._session,
                    self._stall_timeout,
                    self.probe_headers,
                    self._refresh_ready_replicas,
                    self.credentials,
                )
                self.replicas[url] = replica
                self._start_health_check(replica)
        self._refresh_ready_replicas()

    def start_request(self) -> None:
        self.demand += 1
        self.total_request_count += 1
        if not self.ready_replicas:
            self.no_replica_event.set()

    def finish_request(self) -> None:
        self.demand -= 1

    async def select_replica(
        self, prompt_hashes: PromptHashes, headers: Mapping[str, str], replicas: list[Replica]
    ) -> InFlightRequest[Replica]:
        """Select one of `replicas` by load and cached prefix. The caller must call `finish()`."""
        replicas = [replica for replica in replicas if not replica.is_paused] or replicas
        cache_scope = compute_request_scope(headers, self.cache_vary.split(","))
        prompt = prompt_hashes.apply_salt(cache_scope.encode())
        query_targets = self._balancer.get_targets_to_query(prompt, replicas)
        prefix_matches = {}
        if queried := [replica for replica in query_targets if replica.fingerprint]:
            results = await asyncio.gather(
                *(target.query_prefix_match(headers) for target in queried)
            )
            prefix_matches = {
                replica: prefix_match
                for replica, prefix_match in zip(queried, results, strict=True)
                if prefix_match
            }
        return self._balancer.select_target(prompt, replicas, prefix_matches)

    def _start_health_check(self, replica: Replica) -> None:
        replica.health_check_task = self._tasks.create_task(replica.run_health_checks(lambda: True))

    def _refresh_ready_replicas(self) -> None:
        self.ready_replicas = [replica for replica in self.replicas.values() if replica.is_ready]
        # Replicas differ during a rollout. The longest list is the finest partition.
        self.cache_vary = max(
            (replica.cache_vary for replica in self.ready_replicas), key=len, default=""
        )
        if self.ready_replicas:
            for pool in (self, *self._primary_pools):
                pool.request_queue.release_waiters()
        for notify_listener in self.change_listeners:
            notify_listener()


class TenantEndpoint(NamedTuple):
    url: str
    requires_api_key: bool


class TenantPool(ReplicaPool):
    """An untrusted service on the shared gateway, reached through its cluster IP.

    There may be thousands, so each is probed only while it has requests.
    """

    is_trusted = False
    requires_api_key = False

    def update_endpoint(self, endpoint: TenantEndpoint) -> None:
        self.requires_api_key = endpoint.requires_api_key
        if endpoint.url not in self.replicas:
            self.set_replicas([endpoint.url])

    def close(self) -> None:
        """Reject queued requests, since the IP may be reassigned. Started responses continue."""
        self.set_replicas([])
        self.request_queue.close(lambda: ModelNotFoundError(f"{self.name} is no longer shared"))

    async def select_replica(
        self, prompt_hashes: PromptHashes, headers: Mapping[str, str], replicas: list[Replica]
    ) -> InFlightRequest[Replica]:
        """Return the only replica. A prefix index would only use memory."""
        return InFlightRequest(replicas[0], prompt_hashes.size_bytes)

    def start_request(self) -> None:
        super().start_request()
        for replica in self.replicas.values():
            self._ensure_health_check(replica)

    def _start_health_check(self, replica: Replica) -> None:
        replica.is_ready = True
        if self.demand:
            self._ensure_health_check(replica)

    def _ensure_health_check(self, replica: Replica) -> None:
        if not replica.health_check_task or replica.health_check_task.done():
            replica.health_check_task = self._tasks.create_task(
                replica.run_health_checks(lambda: self.demand > 0)
            )
