"""The server's handle to an engine process, and the assignment of devices to those processes."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from llm_core.errors import EngineError, SettingError
from llm_core.settings import Settings
from llm_runtime.engines import ipc
from llm_runtime.engines.interface import EngineConfig, EngineInfo, StepOutput, SwapResult

_STOP_TIMEOUT_SECONDS = 5


class DeviceAssignment(NamedTuple):
    tensor_parallel_size: int
    environments: list[dict[str, str]]  # one for each worker


def assign_devices(settings: Settings, gpus: list[str], cpu_count: int) -> DeviceAssignment:
    """Divide this node's `gpus`, or else its CPUs, among the workers.

    Assumes that every node of a group has the same devices.
    """
    worker_count, node_count = settings.worker_num, settings.num_nodes
    default_size = (
        node_count * max(1, len(gpus) // worker_count) if settings.engine == "vllm" else 1
    )
    tensor_parallel_size = settings.num_gpus or default_size
    if not gpus:
        process_count = math.ceil(tensor_parallel_size * worker_count / node_count)
        defaults = {
            "OMP_NUM_THREADS": str(max(1, cpu_count // process_count)),
            # Each token reads all the weights, which is faster from huge pages.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        }
        environment = {name: os.environ.get(name) or value for name, value in defaults.items()}
        return DeviceAssignment(tensor_parallel_size, [environment] * worker_count)
    required_gpu_count = tensor_parallel_size * worker_count
    if required_gpu_count > len(gpus) * node_count:
        raise SettingError(
            f"TP={tensor_parallel_size} with WORKER_NUM={worker_count} needs {required_gpu_count} "
            f"GPUs, and there are {len(gpus) * node_count}; lower one of them or add GPUs"
        )
    gpus_by_worker = [
        gpus[worker_index * tensor_parallel_size : (worker_index + 1) * tensor_parallel_size]
        for worker_index in range(worker_count)
    ]
    return DeviceAssignment(
        tensor_parallel_size,
        [{"CUDA_VISIBLE_DEVICES": ",".join(worker_gpus)} for worker_gpus in gpus_by_worker],
    )


class EngineWorker:
    """One engine process. It starts on construction, so its imports overlap with the server's."""

    def __init__(self, engine: str, environment: Mapping[str, str]) -> None:
        self._is_connected = self._is_stopped = False
        self._socket, child_socket = socket.socketpair()
        module = "llm_runtime.engines.process"
        with child_socket:
            self._process = subprocess.Popen(
                # -P: the working directory may be the model directory, whose code must not run.
                [sys.executable, "-P", "-m", module, engine, str(child_socket.fileno())],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,  # Ctrl-C is for the server, which drains first
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    async def wait_for_imports(self) -> None:
        await self._connect()
        self.send(ipc.PingMessage())
        await self._receive()

    async def load(self, engine_config: EngineConfig) -> EngineInfo:
        await self._connect()
        self.send(engine_config)
        info = await self._receive()
        assert isinstance(info, EngineInfo)
        return info

    async def swap(self, engine_config: EngineConfig, *, keep_weights: bool) -> SwapResult:
        self.send(ipc.SwapRequest(engine_config, keep_weights))
        while not isinstance(message := await self._receive(), SwapResult):
            pass  # a step of the previous model's aborted requests
        return message

    def close(self) -> None:
        """Close the connection that `load` has opened."""
        self._writer.close()

    def send(self, message: ipc.MessageToEngine) -> None:
        if not self._writer.is_closing():
            self._writer.write(ipc.encode_frame(message))

    async def receive_step(self) -> StepOutput:
        step = await self._receive()
        assert isinstance(step, StepOutput)
        return step

    def stop(self) -> None:
        """Send SIGTERM, and SIGKILL only after a timeout, since killed ranks leak shared memory."""
        if self._is_stopped:  # its process id may have been reused
            return
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
            while time.monotonic() < deadline:
                time.sleep(0.02)
                self._process.poll()
                os.killpg(self._process.pid, 0)  # fails once the whole group is gone
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._is_stopped = True

    async def _connect(self) -> None:
        if not self._is_connected:
            stream, self._writer = await asyncio.open_unix_connection(sock=self._socket)
            self._reader, self._is_connected = ipc.EngineMessageReader(stream), True

    async def _receive(self) -> EngineInfo | StepOutput | SwapResult | ipc.PingMessage:
        try:
            message = await self._reader.read_message()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise EngineError(
                _describe_exit_status(await asyncio.to_thread(self._process.wait))
            ) from None
        if isinstance(message, ipc.FatalErrorMessage):
            raise EngineError(message.message)
        return message


def _describe_exit_status(status: int) -> str:
    if status == -signal.SIGKILL:
        return (
            "the engine's process was killed, most likely for lack of memory; "
            "raise the memory limit or lower MAX_MODEL_LEN"
        )
    cause = signal.Signals(-status).name if status < 0 else f"status {status}"
    return f"the engine's process ended with {cause}"
