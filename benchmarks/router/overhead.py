"""A router's overhead: CPU time per request and per chunk, and memory."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from benchmarks.results import order_for_round
from benchmarks.router.harness import RouterHarness, ScriptedStream, start_harness
from benchmarks.router.routers import (
    GATEWAY,
    GATEWAY_WITHOUT_LOG,
    RouterContender,
    RouterProcess,
    get_cpu_seconds,
    start_routers,
)
from benchmarks.router.traffic import generate_text

_REPLICA_COUNT = 8
_CLIENT_COUNT, _REQUESTS_PER_CLIENT = 32, 100
_CHUNKS_PER_STREAM = 1000
_BATCH_COUNT, _REQUESTS_PER_CLIENT_IN_BATCH = 30, 10
OPEN_STREAMS = 2000


class Overhead(NamedTuple):
    microseconds_per_request: float
    microseconds_per_chunk: float
    mebibytes: float


async def measure_overhead(router: RouterContender, seed: int) -> Overhead:
    rng = random.Random(seed)
    async with (
        start_harness(_REPLICA_COUNT) as harness,
        start_routers(router, harness.urls) as (proxy,),
    ):
        open_stream = partial(_open_stream, harness, proxy, rng)
        send_short_requests = partial(_send_short_requests, open_stream, _REQUESTS_PER_CLIENT)

        async def send_long_stream() -> None:
            # Each chunk is read before the next is written, so none can share a system call.
            stream = await open_stream()
            for _ in range(_CHUNKS_PER_STREAM):
                await stream.send_token()
            await stream.finish()

        await _measure_cpu_microseconds(proxy, send_long_stream)  # opens the connections
        per_request = (
            await _measure_cpu_microseconds(proxy, send_short_requests) / _REQUESTS_PER_CLIENT
        )
        per_chunk = (
            await _measure_cpu_microseconds(proxy, send_long_stream) - per_request
        ) / _CHUNKS_PER_STREAM
        streams = [await open_stream() for _ in range(OPEN_STREAMS)]
        memory = proxy.process.memory_info().rss / 2**20
        for stream in streams:
            await stream.finish()
    return Overhead(per_request, per_chunk, memory)


async def measure_logging_overhead(seed: int) -> tuple[float, float]:
    """Return the CPU microseconds per one-token request, with the request log and without it.

    The difference is smaller than a machine's drift, so the two routers alternate in short batches.
    """
    async with (
        start_harness(_REPLICA_COUNT) as harness,
        start_routers(GATEWAY, harness.urls) as (proxy,),
        start_routers(GATEWAY_WITHOUT_LOG, harness.urls) as (baseline,),
    ):
        totals, rng = {proxy: 0.0, baseline: 0.0}, random.Random(seed)
        for batch_index in range(1 + _BATCH_COUNT):
            for router in order_for_round(totals, batch_index):
                open_stream = partial(_open_stream, harness, router, rng)
                microseconds = await _measure_cpu_microseconds(
                    router,
                    partial(_send_short_requests, open_stream, _REQUESTS_PER_CLIENT_IN_BATCH),
                )
                if batch_index:  # the first batch opens the connections
                    totals[router] += microseconds / _REQUESTS_PER_CLIENT_IN_BATCH / _BATCH_COUNT
    return totals[proxy], totals[baseline]


async def _open_stream(
    harness: RouterHarness, proxy: RouterProcess, rng: random.Random
) -> ScriptedStream:
    stream = await harness.open_stream(
        proxy.url, [{"role": "user", "content": generate_text(rng, 50, 500)}]
    )
    await stream.send_token()
    return stream


async def _send_short_requests(
    open_stream: Callable[[], Awaitable[ScriptedStream]], request_count: int
) -> None:
    for _ in range(request_count):
        await (await open_stream()).finish()


async def _measure_cpu_microseconds(
    proxy: RouterProcess, client: Callable[[], Awaitable[None]]
) -> float:
    """Run `client` concurrently and return the router's CPU time per client."""
    before = get_cpu_seconds(proxy.process)
    await asyncio.gather(*(client() for _ in range(_CLIENT_COUNT)))
    return 1e6 * (get_cpu_seconds(proxy.process) - before) / _CLIENT_COUNT
