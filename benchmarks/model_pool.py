"""A model repository on a CPU: the time of a switch, and the speed of a loaded model."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import workloads
from benchmarks.llama_cpp import build_llama_cpp_router_contender
from benchmarks.load_generator import run_chats
from benchmarks.results import BenchmarkResult, Samples, order_for_round, report_progress
from benchmarks.servers import Contender, ServerProcess, build_own_contender
from benchmarks.testbed import Testbed
from llm_cli.chat_client import ChatClient

# The last is the one that starts the server, so each round begins with a switch.
_MODEL_NAMES = (*(f"tuned-{index}" for index in range(1, 8)), "model")


def _build_pool_contender(model_directory: Path, root: Path) -> Contender:
    """Link one model under each name. The server loads and caches each directory separately."""
    root.mkdir()
    for name in _MODEL_NAMES:
        (root / name).symlink_to(model_directory)
    flags = (f"--model-repository={root}", "--max-loaded-models=1", "--model-cache-gib=12")
    return Contender("llmservice", (sys.executable, "-m", "llm_cli.run", *flags))


def _time_switches(server: ServerProcess, round_index: int) -> float:
    """Return the median time to first token, over one request for each model in turn."""
    chats = [
        {"model": name, "max_tokens": 1}
        | {"messages": [{"role": "user", "content": f"What follows {round_index}{index}?"}]}
        for index, name in enumerate(_MODEL_NAMES)
    ]
    with server.resume():
        return statistics.median(run_chats(server.url, chats, stream_count=1).first_token_seconds)


def measure_model_switch(testbed: Testbed) -> Iterator[BenchmarkResult]:
    model_directory = testbed.model_directory
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        servers = {}
        for contender in (
            _build_pool_contender(model_directory, root / "own"),
            build_llama_cpp_router_contender(model_directory, root / "gguf", _MODEL_NAMES),
        ):
            servers[contender.name] = server = ServerProcess(contender)
            cleanup.callback(server.stop)
            report_progress(f"first loads: {contender.name}: {_time_switches(server, 0):.2f}")
        times: dict[str, list[float]] = {name: [] for name in (*servers, "our own start")}
        for round_index in range(testbed.round_count):
            for name in order_for_round(times, round_index):
                if name in servers:
                    times[name].append(_time_switches(servers[name], round_index + 1))
                else:
                    standalone = ServerProcess(build_own_contender(model_directory))
                    standalone.stop()
                    times[name].append(standalone.seconds_to_first_token)
    own, llama_cpp, start = (Samples(name, values) for name, values in times.items())
    workload = f"first token, {len(_MODEL_NAMES)} models in turn"
    for baseline, target in ((start, 20), (llama_cpp, 1)):
        yield BenchmarkResult(workload, "s", own, baseline, target, is_lower_better=True)


def measure_pooled_decode(testbed: Testbed) -> Iterator[BenchmarkResult]:
    standalone = build_own_contender(testbed.model_directory, name="standalone")
    with tempfile.TemporaryDirectory() as root:
        pool = _build_pool_contender(testbed.model_directory, Path(root, "own"))
        testbed.start_server(pool, _swap_in_measured_model)
        for workload in (workloads.CHAT, workloads.CONCURRENT_CHAT):
            own, baseline = testbed.measure_contenders(workload, pool, standalone)
            yield BenchmarkResult(workload.name, workload.unit, own, baseline, 0.95)
        testbed.stop_servers(pool, standalone)


def _swap_in_measured_model(url: str) -> None:
    """Start the engine with another model. The idle process finishes its imports meanwhile."""
    for name in _MODEL_NAMES[-4:]:
        request = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
        list(ChatClient(url).stream_chat(request))
