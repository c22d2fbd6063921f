"""Sends streaming chat requests to a local server and times them."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

ChatBody = dict[str, Any]


@dataclass(frozen=True)
class LoadResult:
    token_count: int
    seconds: float
    first_token_seconds: list[float]


def run_chats(url: str, chats: Sequence[ChatBody], stream_count: int) -> LoadResult:
    return asyncio.run(_send_chats(url, chats, stream_count))


async def _send_chats(url: str, chats: Sequence[ChatBody], stream_count: int) -> LoadResult:
    slots = asyncio.Semaphore(stream_count)
    timeout = aiohttp.ClientTimeout(total=1800)
    # llama.cpp closes a connection after each stream, with no `Connection: close` header.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        url, connector=connector, timeout=timeout, raise_for_status=True
    ) as session:

        async def stream_with_slot(chat: ChatBody) -> tuple[int, float]:
            async with slots:
                return await stream_chat(session, chat)

        start_time = time.perf_counter()
        results = await asyncio.gather(*map(stream_with_slot, chats))
        seconds = time.perf_counter() - start_time
    return LoadResult(
        sum(tokens for tokens, _ in results), seconds, [first for _, first in results]
    )


async def stream_chat(session: aiohttp.ClientSession, chat: ChatBody) -> tuple[int, float]:
    """Stream one chat and return its `completion_tokens` and time to first token."""
    body = {"model": "model", **chat, "stream": True, "stream_options": {"include_usage": True}}
    start_time = time.perf_counter()
    first, last = None, b""
    async with session.post("/v1/chat/completions", json=body) as response:
        # The client shares the cores with the server, so it parses as little as it can.
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            last = line[6:]
            if first is None and _has_token(json.loads(last)):
                first = time.perf_counter() - start_time
    assert first is not None
    return json.loads(last)["usage"]["completion_tokens"], first


def _has_token(chunk: dict[str, Any]) -> bool:
    return any(c["delta"].get("content") or c["finish_reason"] for c in chunk["choices"])
