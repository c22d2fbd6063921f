"""vLLM's own server, with the project's plugin, on a free port."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import requests

from images.alias_vllm_distribution import write_alias
from tests.support.servers import wait_until

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


@contextlib.contextmanager
def start_vllm_server(flags):
    """Run `vllm serve`, with the package metadata that the CPU image adds for it."""
    alias_directory = tempfile.TemporaryDirectory()
    write_alias(Path(alias_directory.name))
    python_path = filter(None, [alias_directory.name, os.environ.get("PYTHONPATH")])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"serve {flags} --host 127.0.0.1 --port {port}"
    url = f"http://127.0.0.1:{port}"
    server = psutil.Popen(
        [Path(sys.executable).with_name("vllm"), *command.split(), "--enforce-eager"],
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(python_path)},
        stdin=subprocess.DEVNULL,
    )

    def is_healthy():
        assert server.poll() is None
        try:
            return requests.get(f"{url}/health", timeout=5).ok
        except requests.RequestException:
            return False

    try:
        wait_until(is_healthy, timeout=400)
        yield url
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else []:
            process.kill()
        server.wait()
        alias_directory.cleanup()
