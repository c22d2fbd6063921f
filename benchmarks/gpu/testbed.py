"""The servers under comparison, which share one GPU and are measured in turn."""

import dataclasses
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.gpu.synthetic_model import build_word_cycle
from benchmarks.gpu.traffic import Traffic
from benchmarks.results import Samples, order_for_round, report_progress
from benchmarks.servers import Contender, ServerProcess, build_own_contender
from llm_core.model_files.model_directory import read_config

# Three servers fit on an 80 GiB card, so they can alternate without restarts.
GPU_MEMORY_UTILIZATION = 0.3
KV_OFFLOAD_GIB = 32
_MAX_RUNNING_SERVERS = 3
# Pins the memory before the server is ready. A suspended server would not finish in the background.
_BLOCKING_OFFLOAD_FLAG = "--kv-transfer-config.kv_connector_extra_config.async_init=false"
_CACHE_VARIABLES = (
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
)


def build_contenders(model_directory: Path) -> dict[str, Contender]:
    memory_flag = f"--gpu-memory-utilization={GPU_MEMORY_UTILIZATION}"
    stock_command = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
    stock_flags = (str(model_directory), "--served-model-name=model", memory_flag)
    stock_environment = {"VLLM_PLUGINS": "", "VLLM_NO_USAGE_STATS": "1"}
    flags_by_name = {
        "default": [memory_flag],
        "ifq": [memory_flag, "--quantization=ifq"],
        "lookahead": [memory_flag, "--use-lookahead"],
        "offload": [
            memory_flag,
            f"--kv-offload-gib={KV_OFFLOAD_GIB}",
            "--",
            _BLOCKING_OFFLOAD_FLAG,
        ],
        "deepspeed": ["--engine=deepspeed", "--max-model-len=1024"],
    }
    return {
        "stock": Contender("stock", stock_command + stock_flags, stock_environment),
        **{
            name: build_own_contender(model_directory, *flags, name=name)
            for name, flags in flags_by_name.items()
        },
    }


class GpuTestbed:
    def __init__(self, model_directory: Path, round_count: int) -> None:
        self.model_directory = model_directory
        self.contenders = build_contenders(model_directory)
        self._round_count = round_count
        self._word_cycle = build_word_cycle(read_config(model_directory)["vocab_size"])
        self._cache_root = tempfile.TemporaryDirectory()
        self._servers: dict[str, ServerProcess] = {}  # the least recently used first
        self._traffic: dict[str, Traffic] = {}

    def create_traffic(self, *, is_greedy: bool = False) -> Traffic:
        return Traffic(self._word_cycle, is_greedy=is_greedy)

    def restart_server(self, name: str) -> ServerProcess:
        """Start `name` with empty compile caches, as a new pod has."""
        self._stop_server(name)
        if len(self._servers) == _MAX_RUNNING_SERVERS:
            self._stop_server(next(iter(self._servers)))
        cache_directory = tempfile.mkdtemp(dir=self._cache_root.name)
        contender = self.contenders[name]
        caches = {variable: f"{cache_directory}/{variable}" for variable in _CACHE_VARIABLES}
        environment = {**contender.environment, **caches}
        self._servers[name] = ServerProcess(dataclasses.replace(contender, environment=environment))
        self._traffic[name] = self.create_traffic()
        report_progress(f"{name} started in {self._servers[name].seconds_to_first_token:.1f} s")
        return self._servers[name]

    def bind_servers(
        self, names: Sequence[str], measure: Callable[[str, Traffic], float]
    ) -> dict[str, Callable[[], float]]:
        """Start the servers that are not running, and bind `measure` to each one's URL."""
        for name in [name for name in names if name in self._servers]:
            self._servers[name] = self._servers.pop(name)
        for name in names:
            if name not in self._servers:
                self.restart_server(name)

        def measure_server(name: str) -> float:
            with self._servers[name].resume():
                return measure(self._servers[name].url, self._traffic[name])

        return {name: partial(measure_server, name) for name in names}

    def run_alternating_rounds(
        self, measurements: Mapping[str, Callable[[], float]], *, warm_up: bool = True
    ) -> list[Samples]:
        """Take each measurement once in every round, reversing the order between rounds."""
        values: dict[str, list[float]] = {name: [] for name in measurements}
        for round_index in range(self._round_count + warm_up):
            for name in order_for_round(measurements, round_index):
                values[name].append(measurements[name]())
        return [Samples(name, each[warm_up:]) for name, each in values.items()]

    def stop_servers(self) -> None:
        for name in list(self._servers):
            self._stop_server(name)

    def _stop_server(self, name: str) -> None:
        if server := self._servers.pop(name, None):
            server.stop()
