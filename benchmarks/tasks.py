"""Rerank and transcription throughput, against vLLM's own server."""

import argparse
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import requests

from benchmarks.results import (
    HEADINGS,
    BenchmarkResult,
    Samples,
    format_row,
    order_for_round,
    report_progress,
)
from benchmarks.servers import (
    STOCK_VARIANTS,
    ServerProcess,
    build_own_contender,
    build_stock_contender,
)
from benchmarks.speech import SAMPLE_RATE, encode_audio, synthesize_speech
from llm_cli.chat_client import ServerError
from llm_core.model_files.download import download_model
from llm_core.openai import protocol

_QUESTIONS = Path(__file__).with_name("questions.txt").read_text().splitlines()
_PASSAGES = [
    " ".join(words)
    for text in topics.values()
    for paragraph in text.split("\n\n")
    if 40 <= len(words := paragraph.split()) <= 100 and len(paragraph) < 700
]
_DOCUMENTS_PER_QUERY = 20
_QUESTIONS_PER_CLIP = 3


class TaskRequest(NamedTuple):
    path: str
    options: dict[str, Any]  # for `requests.post`
    work: float  # in the task's unit


def create_rerank_request(generator: random.Random) -> TaskRequest:
    documents = generator.sample(_PASSAGES, _DOCUMENTS_PER_QUERY)
    body = {"model": "model", "query": generator.choice(_QUESTIONS), "documents": documents}
    return TaskRequest(protocol.RERANK_PATHS[0], {"json": body}, len(documents))


def create_transcription_request(generator: random.Random) -> TaskRequest:
    samples = synthesize_speech(" ".join(generator.sample(_QUESTIONS, _QUESTIONS_PER_CLIP)))
    options = {"data": {"model": "model"}, "files": {"file": ("a.wav", encode_audio(samples))}}
    return TaskRequest(protocol.TRANSCRIPTIONS_PATH, options, len(samples) / SAMPLE_RATE)


class TaskWorkload(NamedTuple):
    model: str
    unit: str
    create_request: Callable[[random.Random], TaskRequest]


_WORKLOADS = {
    "rerank": TaskWorkload(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "documents/s", create_rerank_request
    ),
    "transcription": TaskWorkload("openai/whisper-tiny", "audio s/s", create_transcription_request),
}


def _send_request(url: str, request: TaskRequest) -> None:
    try:
        response = requests.post(url + request.path, timeout=600, **request.options)
    except requests.ConnectionError as error:
        raise ServerError(str(error)) from error
    if response.status_code == 503:
        raise ServerError(response.text)
    if not response.ok:
        raise RuntimeError(f"{request.path} returned {response.status_code}: {response.text}")


def _measure_throughput(
    server: ServerProcess, batch: Sequence[TaskRequest], client_count: int
) -> float:
    with server.resume(), ThreadPoolExecutor(client_count) as clients:
        start_time, start_cpu_seconds = time.perf_counter(), server.get_total_cpu_seconds()
        list(clients.map(partial(_send_request, server.url), batch))
        seconds = time.perf_counter() - start_time
        cpu_seconds = server.get_total_cpu_seconds() - start_cpu_seconds
    report_progress(f"  {seconds:.2f} s, {cpu_seconds:.2f} CPU s")
    return sum(request.work for request in batch) / seconds


def run_workload(name: str, args: argparse.Namespace) -> list[str]:
    workload, generator, rows = _WORKLOADS[name], random.Random(args.tuning), []
    directory = download_model(workload.model, include_code=False)
    contenders = build_own_contender(directory), build_stock_contender(directory, args.stock)
    warm_up = partial(_send_request, request=workload.create_request(generator))
    with contextlib.ExitStack() as stack:
        servers = {}
        for contender in contenders:
            servers[contender] = ServerProcess(contender, warm_up)
            stack.callback(servers[contender].stop)
        for client_count, request_count in ((1, 4), (8, 8)):
            samples: dict[object, list[float]] = {contender: [] for contender in contenders}
            for round_index in range(args.rounds):
                batch = [workload.create_request(generator) for _ in range(request_count)]
                for contender in order_for_round(contenders, round_index):
                    report_progress(f"{name}, {client_count} clients: {contender.name}")
                    speed = _measure_throughput(servers[contender], batch, client_count)
                    samples[contender].append(speed)
            ours, stock = (Samples(contender.name, samples[contender]) for contender in contenders)
            description = f"{client_count} at a time, {Path(workload.model).name}"
            result = BenchmarkResult(description, workload.unit, ours, stock, target=1)
            rows.append(format_row([f"`{name}`", description, *result.format_cells()]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.tasks", description=__doc__)
    parser.add_argument("names", nargs="*", choices=_WORKLOADS, help="default: all")
    parser.add_argument("--stock", choices=STOCK_VARIANTS, default="float32 eager")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 5))
    parser.add_argument("--tuning", action="store_true", help="use other random inputs")
    args = parser.parse_args()
    rows = [row for name in args.names or _WORKLOADS for row in run_workload(name, args)]
    print(format_row(HEADINGS), format_row(["---"] * len(HEADINGS)), *rows, sep="\n")


if __name__ == "__main__":
    main()
