"""Runs a program in a network namespace whose only reachable server is one of the tests' own.

As a script, it runs inside the namespace: it passes a listening socket out, and executes the
program. The test relays that socket's connections.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
import sys
from urllib.parse import urlsplit

PORT = 8501
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_TIMEOUT_SECONDS = 120


async def run_isolated(command, server_url, **process_options):
    """Run `command` with `server_url` at localhost:PORT. Return its exit status and outputs."""
    target = urlsplit(server_url)

    async def relay_connection(reader, writer):
        server_reader, server_writer = await asyncio.open_connection(target.hostname, target.port)
        await asyncio.gather(_copy(reader, server_writer), _copy(server_reader, writer))

    parent_socket, child_socket = socket.socketpair()
    with parent_socket:
        with child_socket:
            process = await asyncio.create_subprocess_exec(
                *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
                *(sys.executable, __file__, str(child_socket.fileno()), *command),
                pass_fds=[child_socket.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                **process_options,
            )
        _, descriptors, _, _ = await asyncio.to_thread(socket.recv_fds, parent_socket, 1, 1)
    try:
        assert descriptors, await process.communicate()
        listener = socket.socket(fileno=descriptors[0])
        with contextlib.closing(await asyncio.start_server(relay_connection, sock=listener)):
            stdout, stderr = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    return process.returncode, stdout.decode(), stderr.decode()


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)


def _enter_namespace(descriptor, command):
    with socket.socket(fileno=descriptor) as channel, socket.socket() as listener:
        fcntl.ioctl(listener, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        listener.bind(("127.0.0.1", PORT))
        listener.listen()
        socket.send_fds(channel, [b"\0"], [listener.fileno()])
    os.execv(command[0], command)


if __name__ == "__main__":
    _enter_namespace(int(sys.argv[1]), sys.argv[2:])
