"""The `deepspeed` benchmark: the engine with 16 clients, against `generate` in batches of 16.

The baseline has no HTTP overhead, uses the CPU's fastest dtype, and ends each batch as soon as
its last completion ends.
"""

import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from benchmarks import workloads
from benchmarks.load_generator import ChatBody, run_chats
from benchmarks.results import BenchmarkResult, Samples, order_for_round, report_progress
from benchmarks.servers import ServerProcess, build_own_contender
from benchmarks.testbed import Testbed
from llm_runtime.engines.cpu_precision import get_default_cpu_dtype
from llm_runtime.engines.deepspeed import prepare_environment

_CLIENT_COUNT = 16
_TEMPERATURES = (0, 0.7)  # one for each batch of a round, since `generate` takes only one
_COMPLETION_LENGTHS = (16, 32, 64, 128)
_WARM_UP_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}


class StaticBatchBaseline:
    def __init__(self, model_directory: Path) -> None:
        prepare_environment()
        import deepspeed

        dtype = getattr(torch, get_default_cpu_dtype())
        model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
        self._engine = deepspeed.init_inference(model, dtype=dtype)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            model_directory, padding_side="left"
        )

    def measure_throughput(self, chats: list[ChatBody]) -> float:
        start_time = time.perf_counter()
        batches = (
            chats[start : start + _CLIENT_COUNT] for start in range(0, len(chats), _CLIENT_COUNT)
        )
        return sum(map(self._generate, batches)) / (time.perf_counter() - start_time)

    def _generate(self, chats: list[ChatBody]) -> int:
        """Generate one batch and return its completion token count, excluding padding."""
        prompts = self._tokenizer.apply_chat_template(
            [chat["messages"] for chat in chats],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        prompt_length, temperature = prompts["input_ids"].shape[1], chats[0]["temperature"]
        limits = torch.tensor([chat["max_tokens"] for chat in chats])
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
        completions = self._engine.generate(
            **prompts,
            **(sampling if temperature else {"do_sample": False}),
            max_new_tokens=int(limits.max()),
            stopping_criteria=[lambda ids, _scores, **_: ids.shape[1] - prompt_length >= limits],
        )[:, prompt_length:]
        lengths_before_eos = (completions != self._tokenizer.eos_token_id).cumprod(1).sum(1)
        return int((lengths_before_eos + 1).minimum(limits).sum())


def generate_batches(*, is_tuning: bool) -> Iterator[list[ChatBody]]:
    """Yield each round's chats: 3 questions per passage, with evenly distributed `max_tokens`."""
    questions = iter(workloads.CONCURRENT_CHAT.build_prompts(is_tuning))
    passages = iter(workloads.get_manual_passages(600)[0 if is_tuning else 1 :: 2])
    rng = random.Random(0)
    while True:
        chats: list[ChatBody] = []
        for temperature in _TEMPERATURES:
            prompts = list(itertools.islice(questions, _CLIENT_COUNT * 3 // 4))
            prompts += [f"Explain this: {next(passages)}" for _ in range(_CLIENT_COUNT // 4)]
            batch = [
                {"messages": [{"role": "user", "content": prompt}]}
                | {"max_tokens": limit, "temperature": temperature}
                for prompt, limit in zip(prompts, itertools.cycle(_COMPLETION_LENGTHS))
            ]
            chats += rng.sample(batch, len(batch))
        yield chats


def measure_mixed_lengths(testbed: Testbed) -> Iterator[BenchmarkResult]:
    baseline = StaticBatchBaseline(testbed.model_directory)
    server = ServerProcess(build_own_contender(testbed.model_directory, "--engine=deepspeed"))

    def measure_server(chats: list[ChatBody]) -> float:
        with server.resume():
            timing = run_chats(server.url, chats, _CLIENT_COUNT)
        return timing.token_count / timing.seconds

    contenders = {"llmservice": measure_server, "fixed batches": baseline.measure_throughput}
    values: dict[str, list[float]] = {name: [] for name in contenders}
    try:
        for measure in contenders.values():
            measure([_WARM_UP_CHAT])
        for round_index, chats in zip(
            range(testbed.round_count), generate_batches(is_tuning=testbed.is_tuning), strict=False
        ):
            for name in order_for_round(contenders, round_index):
                values[name].append(contenders[name](chats))
                report_progress(f"mixed lengths: {name}: {values[name][-1]:.3g}")
    finally:
        server.stop()
    own, fixed = (Samples(name, samples) for name, samples in values.items())
    yield BenchmarkResult("DeepSpeed, 16 clients", "tokens/s", own, fixed, target=2)
