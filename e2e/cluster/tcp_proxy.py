"""A TCP proxy from the listening socket on stdin to the HOST and PORT in its arguments.

A socket stays in the network namespace that created it, so this connects two namespaces.
"""

import asyncio
import contextlib
import socket
import sys
from asyncio import StreamReader, StreamWriter

_BUFFER_BYTES = 64 * 1024


async def main(host: str, port: int) -> None:
    async def proxy_connection(from_client: StreamReader, to_client: StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(to_client):
            from_server, to_server = await asyncio.open_connection(host, port)
            with contextlib.closing(to_server):
                await asyncio.gather(
                    _copy_stream(from_client, to_server), _copy_stream(from_server, to_client)
                )

    server = await asyncio.start_server(
        proxy_connection, sock=socket.socket(fileno=sys.stdin.fileno())
    )
    await server.serve_forever()


async def _copy_stream(source: StreamReader, destination: StreamWriter) -> None:
    while data := await source.read(_BUFFER_BYTES):
        destination.write(data)
        await destination.drain()
    destination.write_eof()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
