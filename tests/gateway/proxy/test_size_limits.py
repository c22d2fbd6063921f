"""The gateway's size and count limits, at and above each limit."""

import asyncio
import io
import resource

import pytest

from tests.support.gateway import CHAT_PATH, read_error, run_gateway_with_backends

MIB = 2**20


@pytest.fixture
async def gateway():
    async with run_gateway_with_backends(1) as (gateway, _):
        yield gateway


def pad_to_size(template, size):
    return template % (b"x" * (size - len(template % b"")))


async def send_raw_request(gateway, data):
    reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
    writer.write(data)
    return reader, writer


async def get_raw_status(gateway, head):
    reader, writer = await send_raw_request(gateway, head)
    status = (await reader.readline()).split()[1]
    writer.close()
    return int(status)


async def test_body_is_limited_to_32_mib(gateway):
    largest = pad_to_size(b'{"messages": [{"role": "user", "content": "%b"}]}', 32 * MIB)
    assert (await gateway.http.post(CHAT_PATH, data=io.BytesIO(largest))).status == 200
    head = b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (
        CHAT_PATH.encode(),
        2**40,
    )
    assert await get_raw_status(gateway, head) == 413


async def test_headers_are_limited_to_64_kib(gateway):
    template = b"GET /health HTTP/1.1\r\nHost: a\r\nX: %b\r\n\r\n"
    assert await get_raw_status(gateway, pad_to_size(template, 2**16)) == 200
    assert await get_raw_status(gateway, pad_to_size(template, 2**16 + 1)) == 400


@pytest.mark.parametrize(("size", "status"), [(4096, 200), (16 * MIB, 400)])
async def test_stream_options_are_limited_to_4_kib(gateway, size, status):
    body = b'{"stream": true, "stream_options": %b}' % pad_to_size(b'{"a": "%b"}', size)
    assert (await gateway.http.post(CHAT_PATH, data=io.BytesIO(body))).status == status


async def test_in_flight_requests_are_limited_to_10000():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit < 12_000:
        pytest.skip("this process may not open that many files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    async with run_gateway_with_backends(1, "--max-waiting=20000") as (gateway, backend):
        backend.probe_status = 503
        await gateway.wait_for_metric("replicas_ready", 0)
        request = b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}" % CHAT_PATH.encode()
        connections = [await send_raw_request(gateway, request) for _ in range(10_000)]
        await gateway.wait_for_metric("requests_waiting", 10_000)
        for _ in range(100):
            assert "has 10000 requests" in (await read_error(await gateway.post_chat()))["message"]
        for _, writer in connections:
            writer.close()
        await gateway.wait_for_metric("requests_waiting", 0)
