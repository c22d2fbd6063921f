"""Measures the CPU time of a real engine's step on one core, for the simulated replicas."""

import random
import statistics
from pathlib import Path

import psutil
import requests

from benchmarks.load_generator import run_chats
from benchmarks.router.routers import get_cpu_seconds
from benchmarks.router.simulated_engine import StepCosts
from benchmarks.router.traffic import generate_text
from llm_cli.local_server import LocalServer

_BATCH_SIZES = (1, 3, 6)
_COMPLETION_TOKENS = 32
_PROMPT_TOKENS = (200, 600, 1200, 2000)


def fit_step_costs(model: Path) -> StepCosts:
    rng = random.Random(0)

    with LocalServer([f"--model-path={model}"], {"OMP_NUM_THREADS": "1"}) as server:
        server.wait_until_ready()
        engines = psutil.Process(server.process.pid).children(recursive=True)

        def measure_cpu_seconds(prompt: str, max_tokens: int, batch_size: int = 1) -> float:
            messages = [{"role": "user", "content": prompt}]
            chat = {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}
            before = sum(map(get_cpu_seconds, engines))
            run_chats(server.url, [chat] * batch_size, batch_size)
            return sum(map(get_cpu_seconds, engines)) - before

        measure_cpu_seconds("Warm up.", _COMPLETION_TOKENS // 8)
        prompts = [generate_text(rng, tokens, tokens) for tokens in _PROMPT_TOKENS]
        lengths = [_count_tokens(server.url, prompt) for prompt in prompts]
        prefill_seconds = [measure_cpu_seconds(prompt, 1) for prompt in prompts]
        # Reusing a cached prompt gives the decode steps a typical context length.
        steps = [
            (
                measure_cpu_seconds(prompts[2], 1 + _COMPLETION_TOKENS, batch_size)
                - measure_cpu_seconds(prompts[2], 1, batch_size)
            )
            / _COMPLETION_TOKENS
            for batch_size in _BATCH_SIZES
        ]
    decode_token, step = statistics.linear_regression(_BATCH_SIZES, steps)
    prefill_token, _ = statistics.linear_regression(lengths, prefill_seconds, proportional=True)
    return StepCosts(step, decode_token, prefill_token)


def _count_tokens(url: str, prompt: str) -> int:
    response = requests.post(f"{url}/tokenize", json={"prompt": prompt}, timeout=60)
    return int(response.json()["count"])
