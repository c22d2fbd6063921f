"""The two routers under comparison, as processes on loopback."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.servers import find_free_port

_START_TIMEOUT_SECONDS = 120
# Its defaults suit hundreds of requests at a replica. Here they would send everything to one.
_CACHE_AWARE_FLAGS = ["--policy=cache_aware", "--balance-abs-threshold=8", "--cache-threshold=0.5"]


@dataclass(frozen=True)
class RouterContender:
    name: str
    command: Callable[[Sequence[str]], list[str]]  # from the replicas' URLs
    process_count: int = 1


def _build_gateway_command(urls: Sequence[str]) -> list[str]:
    program = str(Path(sys.executable).with_name("llmservice"))
    return [program, "gateway", f"--backend=model={','.join(urls)}"]


def _build_baseline_gateway_command(urls: Sequence[str]) -> list[str]:
    module = "benchmarks.router.gateway_without_telemetry"
    return [sys.executable, "-m", module, *_build_gateway_command(urls)[1:]]


def _build_vllm_router_command(policy: list[str], urls: Sequence[str]) -> list[str]:
    program = str(Path(sys.executable).with_name("vllm-router"))
    metrics = ["--prometheus-host=127.0.0.1", f"--prometheus-port={find_free_port()}"]
    return [program, *policy, "--log-level=error", *metrics, "--worker-urls", *urls]


GATEWAY = RouterContender("llmservice", _build_gateway_command)
GATEWAY_WITHOUT_LOG = RouterContender("no request id or log", _build_baseline_gateway_command)
TWO_GATEWAYS = RouterContender("llmservice, two routers", _build_gateway_command, process_count=2)
CACHE_AWARE = RouterContender(
    "vllm-router cache_aware", partial(_build_vllm_router_command, _CACHE_AWARE_FLAGS)
)
ROUND_ROBIN = RouterContender(
    "vllm-router round_robin", partial(_build_vllm_router_command, ["--policy=round_robin"])
)


@dataclass(frozen=True)
class RouterProcess:
    url: str
    process: psutil.Process


def get_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


@contextlib.asynccontextmanager
async def start_routers(
    router: RouterContender, urls: Sequence[str]
) -> AsyncIterator[list[RouterProcess]]:
    async with contextlib.AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(_start_router(router, urls))
            for _ in range(router.process_count)
        ]


@contextlib.asynccontextmanager
async def _start_router(
    router: RouterContender, urls: Sequence[str]
) -> AsyncIterator[RouterProcess]:
    port = find_free_port()
    url, address = f"http://127.0.0.1:{port}", ["--host=127.0.0.1", f"--port={port}"]
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([*router.command(urls), *address], stdout=log, stderr=log)
        try:
            async with (
                asyncio.timeout(_START_TIMEOUT_SECONDS),
                aiohttp.ClientSession(url) as session,
            ):
                while not await _is_healthy(session):
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"{router.name} did not start: {log.read()[-2000:]!r}")
                    await asyncio.sleep(0.05)
            yield RouterProcess(url, process)
        finally:
            process.kill()
            process.wait()


async def _is_healthy(session: aiohttp.ClientSession) -> bool:
    try:
        async with session.get("/health") as response:
            return response.ok
    except aiohttp.ClientError:
        return False
