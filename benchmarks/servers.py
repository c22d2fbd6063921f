"""The servers under comparison. Only the one being measured runs; the rest are suspended."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from llm_cli.chat_client import ChatClient, ServerError
from llm_runtime import hardware

_START_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Contender:
    name: str
    command: tuple[str, ...]  # without its port
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)

    def add_flags(self, name_suffix: str, *flags: str) -> "Contender":
        return Contender(f"{self.name}, {name_suffix}", (*self.command, *flags), self.environment)


def build_own_contender(model: Path, *flags: str, name: str = "llmservice") -> Contender:
    return Contender(name, (sys.executable, "-m", "llm_cli.run", f"--model-path={model}", *flags))


def build_stock_contender(model: Path, variant: str, cache_gib: int = 1) -> Contender:
    """Describe vLLM's own server, with a bounded KV cache and a thread on every core."""
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_PLUGINS": "",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": str(cache_gib),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(hardware.get_cpu_count()),
        "HF_HUB_OFFLINE": "1",
    }
    command = (sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}")
    flags = ("--served-model-name=model", "--max-num-seqs=256", *STOCK_VARIANTS[variant])
    return Contender(f"stock ({variant})", command + flags, environment)


STOCK_VARIANTS = {
    "float32 compiled": ("--dtype=float32",),
    "float32 eager": ("--dtype=float32", "--enforce-eager"),
    "defaults": (),
    "eager": ("--enforce-eager",),
}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _request_one_token(url: str) -> None:
    request = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    list(ChatClient(url).stream_chat(request))


class ServerProcess:
    def __init__(
        self, contender: Contender, send_first_request: Callable[[str], None] = _request_one_token
    ) -> None:
        """`send_first_request` takes the URL, and raises `ServerError` until the server is up."""
        self._send_first_request = send_first_request
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # closed in `stop`
        command = list(contender.command)
        end_of_flags = command.index("--") if "--" in command else len(command)
        command[end_of_flags:end_of_flags] = ["--host", "127.0.0.1", "--port", str(port)]
        start_time = time.perf_counter()
        self._process = psutil.Popen(
            command,
            env={**os.environ, **contender.environment},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # an exiting shell sends SIGHUP to its stopped processes
        )
        try:
            self._wait_for_first_token(start_time + _START_TIMEOUT_SECONDS)
        except BaseException:
            self.stop()
            raise
        self.seconds_to_first_token = time.perf_counter() - start_time
        self._send_signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def resume(self) -> Iterator[None]:
        self._send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._send_signal(signal.SIGSTOP)

    def get_api_cpu_seconds(self) -> float:
        """Return the parent process's CPU time. In both servers it runs only the API."""
        times = self._process.cpu_times()
        return float(times.user + times.system)

    def get_total_cpu_seconds(self) -> float:
        processes = [self._process, *self._process.children(recursive=True)]
        return float(sum(sum(process.cpu_times()[:2]) for process in processes))

    def stop(self) -> None:
        self._send_signal(signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def _send_signal(self, signal_number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)

    def _wait_for_first_token(self, deadline: float) -> None:
        while self._process.poll() is None and time.perf_counter() < deadline:
            with contextlib.suppress(ServerError):
                self._send_first_request(self.url)
                return
            time.sleep(0.1)
        self._log.seek(0)
        raise ServerError(f"the server did not start:\n{self._log.read().decode()[-4000:]}")
