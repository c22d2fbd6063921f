"""Tensor parallelism: the engine's process is rank 0, and followers repeat its runner calls.

Followers are child processes in its process group, and each exits when its connection closes.

Ranks allocate alike, so an oversized pass runs out of memory on all of them between the same two
collectives. Each follower then reports its collective count. If all equal rank 0's, no collective
is pending, and only that pass fails. Any other failure leaves a rank blocked, and ends the engine.
"""

import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn, cast

import torch

from llm_core.errors import EngineError, ModelError
from llm_runtime.engines.adapter_cache import AdapterStore
from llm_runtime.engines.deepspeed.allocation_limit import (
    AllocationLimit,
    create_allocation_limit,
    is_allocation_failure,
)
from llm_runtime.engines.deepspeed.runners.interface import ModelRunner, ScheduledChunk
from llm_runtime.engines.interface import AdapterRef, EngineConfig
from llm_runtime.quantization.int8 import Tensor

_FOLLOWER_MODULE = "llm_runtime.engines.deepspeed.follower"
_LOOPBACK = "127.0.0.1"
_RECOVERED_MESSAGE = "recovered"
_RECOVERY_TIMEOUT_SECONDS = 60


class _BroadcastAdapterStore:
    def __init__(self, store: AdapterStore, broadcast: Callable[[object], None]) -> None:
        self._store = store
        self._broadcast = broadcast

    def load(self, adapter: AdapterRef) -> None:
        self._broadcast(("load", adapter))
        self._store.load(adapter)

    def unload(self, adapter: AdapterRef) -> None:
        self._broadcast(("unload", adapter))
        self._store.unload(adapter)


class TensorParallelRunner:
    """Wraps rank 0's runner, and broadcasts each call to the followers."""

    def __init__(
        self, engine_config: EngineConfig, device: str, load_runner: Callable[[], ModelRunner]
    ) -> None:
        listener = socket.create_server((_LOOPBACK, 0))  # torch would listen on every address
        port = listener.getsockname()[1]
        self._followers = [
            _spawn_follower(engine_config, rank, port)
            for rank in range(1, engine_config.tensor_parallel_size)
        ]
        self._failed_collective_counts: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._watch_followers, daemon=True).start()
        _init_process_group(device, 0, engine_config.tensor_parallel_size, port, listener.detach())
        self._runner = load_runner()
        self.capabilities = self._runner.capabilities
        self.adapters: AdapterStore = _BroadcastAdapterStore(self._runner.adapters, self._broadcast)

    def split_batch(self, chunks: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
        return self._runner.split_batch(chunks)

    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        self._broadcast(chunks)
        try:
            return self._runner.run(chunks)
        except Exception as error:
            if not is_allocation_failure(error):
                raise EngineError(f"a tensor-parallel pass failed: {error}") from error
            if not self._have_followers_failed_in_lockstep():
                raise _build_partial_oom_error(error) from error
            self._broadcast(_RECOVERED_MESSAGE)
            raise

    def free_sequence(self, sequence_id: int) -> None:
        self._broadcast(sequence_id)
        self._runner.free_sequence(sequence_id)

    def _broadcast(self, message: object) -> None:
        for follower in self._followers:
            follower.send(message)

    def _have_followers_failed_in_lockstep(self) -> bool:
        try:
            counts = {
                self._failed_collective_counts.get(timeout=_RECOVERY_TIMEOUT_SECONDS)
                for _ in self._followers
            }
        except queue.Empty:
            return False
        return counts == {_count_collectives()}

    def _watch_followers(self) -> NoReturn:
        """Raise when a follower reports a fatal error or exits, which an idle engine would miss."""
        while True:
            follower = cast(Connection, wait(self._followers)[0])
            try:
                message = follower.recv()
            except (EOFError, OSError):
                message = "its process was killed or has crashed"
            if not isinstance(message, int):
                rank = 1 + self._followers.index(follower)
                raise EngineError(f"{message} (on tensor-parallel rank {rank})")
            self._failed_collective_counts.put(message)


def run_follower(
    leader_connection: Connection, device: str, load_runner: Callable[[EngineConfig], ModelRunner]
) -> NoReturn:
    """Load this rank's runner, and execute the leader's calls until the connection closes."""
    engine_config, rank, port = leader_connection.recv()
    _init_process_group(device, rank, engine_config.tensor_parallel_size, port)
    runner = load_runner(engine_config)
    allocation_limit = create_allocation_limit(engine_config, device)
    with torch.inference_mode():
        while True:
            match leader_connection.recv():
                case int(sequence_id):
                    runner.free_sequence(sequence_id)
                case ("load", AdapterRef() as adapter):
                    with suppress(ModelError):  # rank 0 raises it too
                        runner.adapters.load(adapter)
                case ("unload", AdapterRef() as adapter):
                    runner.adapters.unload(adapter)
                case chunks:
                    _run_follower_pass(leader_connection, runner, chunks, allocation_limit)


def _run_follower_pass(
    leader_connection: Connection,
    runner: ModelRunner,
    chunks: list[ScheduledChunk],
    allocation_limit: AllocationLimit | None,
) -> None:
    try:
        with allocation_limit.enforce() if allocation_limit else nullcontext():
            runner.run(chunks)
    except Exception as error:
        if not is_allocation_failure(error):
            raise
        leader_connection.send(_count_collectives())
        has_message = leader_connection.poll(_RECOVERY_TIMEOUT_SECONDS)
        if not has_message or leader_connection.recv() != _RECOVERED_MESSAGE:
            raise _build_partial_oom_error(error) from error


def _count_collectives() -> int:
    """Count the collectives that this rank has started, in DeepSpeed's groups too."""
    groups = torch.distributed.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def _build_partial_oom_error(error: Exception) -> EngineError:
    return EngineError(
        f"only some tensor-parallel ranks ran out of memory: {error}; "
        "lower MAX_BATCH_SIZE or MAX_MODEL_LEN"
    )


def _spawn_follower(engine_config: EngineConfig, rank: int, port: int) -> Connection:
    parent_connection, child_connection = Pipe()
    with child_connection:
        subprocess.Popen(
            [sys.executable, "-P", "-m", _FOLLOWER_MODULE, str(child_connection.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_connection.fileno()],
        )
    parent_connection.send((engine_config, rank, port))
    return parent_connection


def _init_process_group(
    device: str, rank: int, world_size: int, port: int, listener_fd: int | None = None
) -> None:
    os.environ["LOCAL_RANK"] = str(rank)  # DeepSpeed selects its GPU by this
    if device == "cuda":
        torch.cuda.set_device(rank)
    store = torch.distributed.TCPStore(
        _LOOPBACK, port, world_size, is_master=rank == 0, master_listen_fd=listener_fd
    )
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
