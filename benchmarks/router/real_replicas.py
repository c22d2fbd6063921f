"""Long conversations on two real replicas, whose caches hold only a share of them."""

import asyncio
import contextlib
import dataclasses
import json
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from benchmarks.router.simulation import CACHE_TOKENS, USERS_PER_REPLICA, RoutingResult
from benchmarks.router.traffic import CONVERSATIONS, Messages, SharedTexts, generate_text
from llm_cli.local_server import LocalServer
from llm_runtime import hardware

REPLICA_COUNT = 2
_SCALE = 2  # half the simulation's users and half its cache, which halves the time
_USER_COUNT = REPLICA_COUNT * USERS_PER_REPLICA // _SCALE
_BLOCK_TOKENS = 32
_MAX_HISTORY_TURNS = 16
_TURNS_PER_USER = 20
_COMPLETION_TOKENS = 32

# Maps a chat to its URL and request body, for the duration of the request.
RequestTarget = Callable[
    [Messages], contextlib.AbstractAsyncContextManager[tuple[str, dict[str, Any]]]
]


class _TurnResult(NamedTuple):
    completion: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def render_chatml(messages: Messages) -> str:
    """Render `messages` in the model's chat format, so a completion equals the chat request."""
    turns = (f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return "".join(turns) + "<|im_start|>assistant\n"


@contextlib.contextmanager
def start_replicas(model: Path) -> Iterator[list[str]]:
    blocks = CACHE_TOKENS // _SCALE // _BLOCK_TOKENS
    args = [f"--model-path={model}", "--max-model-len=5120", "--"]
    args += [f"--block-size={_BLOCK_TOKENS}", f"--num-gpu-blocks-override={blocks}"]
    threads = {"OMP_NUM_THREADS": str(max(1, hardware.get_cpu_count() // REPLICA_COUNT))}
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(LocalServer(args, threads)) for _ in range(REPLICA_COUNT)]
        for server in servers:
            server.wait_until_ready()
        yield [server.url for server in servers]


async def run_conversations(target: RequestTarget, seed: int) -> RoutingResult:
    texts = SharedTexts.generate(random.Random(seed), REPLICA_COUNT)
    # The same conversations for every router, but none that an earlier one has left in a cache.
    system_prompt = f"{uuid.uuid4().hex[:8]} {texts.short_system_prompt}"
    texts = dataclasses.replace(texts, short_system_prompt=system_prompt)
    results: list[_TurnResult] = []
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(), raise_for_status=True
    ) as http:

        def create_user(user_index: int) -> Callable[[], Awaitable[None]]:
            rng = random.Random(f"{seed} {user_index}")
            user = CONVERSATIONS.create_user(rng, texts)
            messages = next(user)
            for _ in range(rng.randint(0, _MAX_HISTORY_TURNS)):
                messages = user.send(generate_text(rng, _COMPLETION_TOKENS, _COMPLETION_TOKENS))

            async def run_turn() -> None:
                nonlocal messages
                async with target(messages) as (url, body):
                    result = await _send_turn(http, url, body)
                results.append(result)
                messages = user.send(result.completion)

            return run_turn

        users = [create_user(user_index) for user_index in range(_USER_COUNT)]
        await asyncio.gather(*(run_turn() for run_turn in users))  # fills the caches
        results.clear()
        turns = iter(range(_USER_COUNT * _TURNS_PER_USER))

        async def run_turns(run_turn: Callable[[], Awaitable[None]]) -> None:
            for _ in turns:
                await run_turn()

        start_time = time.perf_counter()
        await asyncio.gather(*map(run_turns, users))
        seconds = time.perf_counter() - start_time
    outcome = RoutingResult.from_measurements(
        len(results) * _COMPLETION_TOKENS, seconds, [each.first_token_seconds for each in results]
    )
    cached = sum(each.cached_tokens for each in results)
    return dataclasses.replace(
        outcome, cached_token_ratio=cached / sum(each.prompt_tokens for each in results)
    )


async def _send_turn(http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _TurnResult:
    """Send one turn, with a fixed completion length."""
    fields = {
        "model": "model",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": _COMPLETION_TOKENS,
        "ignore_eos": True,
        "seed": 0,
    }
    start_time, first_token_seconds, completion = time.perf_counter(), 0.0, ""
    async with http.post(url, json=body | fields) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first_token_seconds = first_token_seconds or time.perf_counter() - start_time
                chunk = json.loads(line[6:])
                for choice in chunk["choices"]:
                    completion += (
                        choice["delta"]["content"] if "delta" in choice else choice["text"]
                    )
    usage = chunk["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return _TurnResult(completion, first_token_seconds, usage["prompt_tokens"], cached)
