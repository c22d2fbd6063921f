"""Users and simulated replicas on a virtual clock, with a real router between them.

The clock does not advance while a request is inside the router. So a result depends on the
router's choices alone, and not on its speed or on what else the machine is doing.
"""

import heapq
import itertools
import random
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from benchmarks.router.simulated_engine import SimulatedEngine, SimulatedRequest, StepCosts
from benchmarks.router.traffic import (
    Messages,
    SharedTexts,
    TrafficPattern,
    UserScript,
    generate_text,
    join_messages,
)

USERS_PER_REPLICA = 6
CACHE_TOKENS = 12_288  # about eight conversations, or six documents
_THINK_SECONDS = 1.0
_WARM_UP_SECONDS, _DURATION_SECONDS = 60, 150


class RoutedRequest(Protocol):
    """A request that a router has assigned to a replica."""

    replica_index: int

    async def send_first_token(self) -> None: ...

    async def finish(self) -> None: ...


RouteFunction = Callable[[Messages], Awaitable[RoutedRequest]]


@dataclass(frozen=True)
class RoutingResult:
    tokens_per_second: float
    p90_first_token_seconds: float
    cached_token_ratio: float | None = None  # of prompt tokens; only real replicas report it

    @classmethod
    def from_measurements(
        cls, token_count: int, seconds: float, first_token_seconds: list[float]
    ) -> "RoutingResult":
        return cls(token_count / seconds, statistics.quantiles(first_token_seconds, n=10)[-1])


@dataclass(frozen=True)
class _SimulatedUser:
    script: UserScript
    rng: random.Random  # per user, so that every router gets the same traffic


class Simulation:
    def __init__(
        self,
        route: RouteFunction,
        traffic: TrafficPattern,
        replica_count: int,
        costs: StepCosts,
        seed: int,
        *,
        has_shared_cache: bool = False,
    ):
        self._route = route
        shared_cache: set[int] | None = set() if has_shared_cache else None
        slowdowns = [traffic.first_replica_slowdown, *[1] * (replica_count - 1)]
        self._engines = [
            SimulatedEngine(costs, CACHE_TOKENS, each, shared_cache) for each in slowdowns
        ]
        self._busy: set[SimulatedEngine] = set()
        self._requests: dict[SimulatedRequest, tuple[_SimulatedUser, RoutedRequest, float]] = {}
        self._event_queue: list[tuple[float, int, Callable[[], Awaitable[None]]]] = []
        self._event_ids = itertools.count()
        self._now = 0.0
        self._token_count = 0
        self._first_token_seconds: list[float] = []
        texts = SharedTexts.generate(random.Random(seed), replica_count)
        for user_index in range(USERS_PER_REPLICA * replica_count):
            rng = random.Random(f"{seed} {user_index}")
            user = _SimulatedUser(traffic.create_user(rng, texts), rng)
            self._schedule_event(
                rng.uniform(0, 10), partial(self._send_request, user, next(user.script))
            )

    async def run(self) -> RoutingResult:
        while self._event_queue[0][0] < _DURATION_SECONDS:
            self._now, _, callback = heapq.heappop(self._event_queue)
            await callback()
        # A request that is still waiting counts, or starving it would improve the p90.
        waits = [
            self._now - sent_at
            for request, (_, _, sent_at) in self._requests.items()
            if not request.generated_token_count
        ]
        for _, routed, _ in self._requests.values():
            await routed.finish()
        measured = _DURATION_SECONDS - _WARM_UP_SECONDS
        return RoutingResult.from_measurements(
            self._token_count, measured, self._first_token_seconds + waits
        )

    def _schedule_event(self, seconds: float, callback: Callable[[], Awaitable[None]]) -> None:
        heapq.heappush(self._event_queue, (self._now + seconds, next(self._event_ids), callback))

    async def _send_request(self, user: _SimulatedUser, messages: Messages) -> None:
        routed = await self._route(messages)
        request, engine = (
            SimulatedRequest(join_messages(messages), generate_text(user.rng, 32, 96)),
            self._engines[routed.replica_index],
        )
        self._requests[request] = user, routed, self._now
        engine.waiting.append(request)
        if engine not in self._busy:
            self._busy.add(engine)
            self._schedule_event(engine.begin_step(), partial(self._end_step, engine))

    async def _end_step(self, engine: SimulatedEngine) -> None:
        is_measured = self._now > _WARM_UP_SECONDS
        for request in engine.end_step():
            self._token_count += is_measured
            user, routed, sent_at = self._requests[request]
            if request.generated_token_count == 1:
                await routed.send_first_token()
                if is_measured:
                    self._first_token_seconds.append(self._now - sent_at)
            if request.is_done:
                del self._requests[request]
                await routed.finish()
                think_seconds = user.rng.expovariate(1 / _THINK_SECONDS)
                self._schedule_event(
                    think_seconds,
                    partial(self._send_request, user, user.script.send(request.completion)),
                )
        if engine.running or engine.waiting:
            self._schedule_event(engine.begin_step(), partial(self._end_step, engine))
        else:
            self._busy.remove(engine)
