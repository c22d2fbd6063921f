"""The `translated-routes` benchmark: CPU time per streamed token of Responses and Messages."""

import argparse
import asyncio
import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import aiohttp

from benchmarks.commands import CLI_PATH
from benchmarks.gpu.synthetic_model import write_model
from benchmarks.results import (
    HEADINGS,
    BenchmarkResult,
    Samples,
    format_row,
    order_for_round,
    report_progress,
)
from benchmarks.servers import Contender, ServerProcess, build_own_contender, build_stock_contender
from llm_core.openai.protocol import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH

_STREAM_COUNT, _TOKENS_PER_STREAM = 64, 256
# The model only has to keep the API process busy. It never generates EOS.
_MODEL_SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_TRANSLATED_PATHS = (RESPONSES_PATH, MESSAGES_PATH)
_TOKEN_COUNT_PATTERN = re.compile(rb'"(?:completion|output)_tokens":\s*(\d+)')


def _build_body(path: str, text: str, max_tokens: int) -> dict[str, object]:
    body: dict[str, object] = {"model": "model", "stream": True, "temperature": 0}
    if path == RESPONSES_PATH:
        return body | {"input": text, "max_output_tokens": max_tokens}
    body |= {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    return body | {"stream_options": {"include_usage": True}} if path == CHAT_PATH else body


async def _stream_tokens(url: str, path: str, max_tokens: int) -> int:
    """Run the streams concurrently, and return the token count that the server reported."""
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:

        async def read_stream(index: int) -> int:
            body = _build_body(path, f"Request {index}: continue the list", max_tokens)
            async with session.post(path, json=body) as response:
                return int(_TOKEN_COUNT_PATTERN.findall(await response.read())[-1])

        return sum(await asyncio.gather(*map(read_stream, range(_STREAM_COUNT))))


def _measure_microseconds_per_token(server: ServerProcess, path: str, max_tokens: int) -> float:
    before = server.get_api_cpu_seconds()
    token_count = asyncio.run(_stream_tokens(server.url, path, max_tokens))
    return 1e6 * (server.get_api_cpu_seconds() - before) / token_count


@contextlib.contextmanager
def _start_servers(model: Path, *, with_stock: bool) -> Iterator[dict[str, ServerProcess]]:
    with contextlib.ExitStack() as stack:

        def start_server(contender: Contender) -> ServerProcess:
            server = ServerProcess(contender)
            stack.callback(server.stop)
            stack.enter_context(server.resume())  # only each server's own CPU time is measured
            return server

        concurrency = f"--limit-worker-concurrency={_STREAM_COUNT}"
        servers = {"runtime": start_server(build_own_contender(model, concurrency))}
        backend = f"--backend=model={servers['runtime'].url}"
        servers["gateway"] = start_server(Contender("gateway", (CLI_PATH, "gateway", backend)))
        if with_stock:
            servers["stock"] = start_server(build_stock_contender(model, "float32 eager"))
        yield servers


def measure_routes(
    servers: Mapping[str, ServerProcess], round_count: int
) -> Iterator[BenchmarkResult]:
    cases = [(name, path) for name in servers for path in _TRANSLATED_PATHS]
    cases += [("runtime", CHAT_PATH), ("gateway", CHAT_PATH)]
    cases.sort()
    for name, path in cases:  # a warm-up
        _measure_microseconds_per_token(servers[name], path, 8)
    values = defaultdict[tuple[str, str], list[float]](list)
    for round_index in range(round_count):
        for name, path in order_for_round(cases, round_index):
            value = _measure_microseconds_per_token(servers[name], path, _TOKENS_PER_STREAM)
            values[name, path].append(value)
            report_progress(f"{name} {path}: {value:.3g}")
    for path in _TRANSLATED_PATHS:
        for name, baseline, target in [
            ("runtime", Samples("chat", values["runtime", CHAT_PATH]), 1 / 1.1),
            ("gateway", Samples("chat", values["gateway", CHAT_PATH]), 1 / 1.1),
            ("runtime", Samples("stock", values["stock", path]), 2),
        ]:
            if baseline.values:
                workload, own = f"{name} CPU per token, `{path}`", Samples(name, values[name, path])
                yield BenchmarkResult(workload, "µs", own, baseline, target, is_lower_better=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-stock", action="store_true", help="compare only with chat")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_model(model := Path(directory, "model"), _MODEL_SHAPE)
        with _start_servers(model, with_stock=not args.no_stock) as servers:
            results = list(measure_routes(servers, args.rounds))
    print(format_row(HEADINGS), format_row(["---"] * len(HEADINGS)), sep="\n")
    for result in results:
        print(format_row(["`translated-routes`", result.workload_name, *result.format_cells()]))


if __name__ == "__main__":
    main()
