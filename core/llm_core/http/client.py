"""Size-limited reads of an untrusted HTTP response."""

import asyncio
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import aiohttp


MAX_ERROR_BODY_BYTES = 64 * 1024


async def read_at_most(max_bytes: int, response: "aiohttp.ClientResponse") -> bytes:
    try:
        return await response.content.readexactly(max_bytes)
    except asyncio.IncompleteReadError as error:
        return error.partial


async def read_json_response[T](
    response: "aiohttp.ClientResponse", target_type: type[T], max_bytes: int
) -> T:
    """Decode the body. Raise ValueError if it is not a `target_type` or exceeds `max_bytes`."""
    body = await read_at_most(max_bytes + 1, response)
    if len(body) > max_bytes:
        raise ValueError(f"the response is larger than {max_bytes} bytes")
    try:
        return msgspec.json.decode(body, type=target_type)
    except RecursionError:
        raise ValueError("the response is nested too deeply") from None


def parse_retry_after(retry_after: str) -> int:
    """Parse a Retry-After header as seconds. A date or an empty value counts as 1."""
    return int(retry_after[:9]) if retry_after.isdecimal() else 1
