"""Starts processes through the fork server, which has already imported an engine."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

_SERVER_SCRIPT = Path(__file__).with_name("server.py")
# Python or a library reads these when it is loaded, so a forked process would ignore them.
_IMPORT_TIME_PREFIXES = (
    *("CUDA_", "DS_ACCELERATOR", "GLIBC_", "HF_", "HOME", "LD_", "MKL_", "OMP_", "PYTHON"),
    *("TMPDIR", "TORCH", "TRANSFORMERS_", "VLLM_", "XDG_"),
)


def can_fork(environment):
    """Return whether a forked process would apply every variable in `environment`."""
    return not any(name.startswith(_IMPORT_TIME_PREFIXES) for name in environment)


class ForkServer:
    def __init__(self, engine):
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SERVER_SCRIPT, engine],
                stdin=server_socket,
                env=os.environ | {"OMP_NUM_THREADS": "1"},  # a thread pool does not survive a fork
                process_group=0,  # after Ctrl-C, fixtures still need it to stop their servers
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._lock = threading.Lock()

    def spawn(self, command, environment, log_file):
        """Run `command`, which is `python -m ...`, with a pipe as its standard input."""
        read_descriptor, write_descriptor = os.pipe()
        request = {"args": command, "env": environment, "cwd": str(Path.cwd())}
        pid = self._call({"spawn": request}, [read_descriptor, log_file.fileno()])
        os.close(read_descriptor)
        return ForkedProcess(self, pid, os.fdopen(write_descriptor, "wb"))

    def get_exit_status(self, pid):
        return self._call({"poll": pid})

    def close(self):
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._socket.close()

    def _call(self, request, descriptors=()):
        with self._lock:
            self._connection.send(request)
            if descriptors:
                socket.send_fds(self._socket, [b"\0"], descriptors)
            return self._connection.recv()


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use, for a child of the fork server."""

    def __init__(self, server, pid, stdin):
        self._server, self.pid, self.stdin = server, pid, stdin
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.get_exit_status(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        start_time = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start_time > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def communicate(self):
        self.stdin.close()
        self.wait()

    def send_signal(self, signal_number):
        if self.poll() is None:  # only polling reaps it, so its PID has not been reused
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def get_fork_server(engine):
    server = ForkServer(engine)
    atexit.register(server.close)
    return server
