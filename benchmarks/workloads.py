"""The benchmarks' prompts. None repeats within a workload, and completions end at EOS or
`max_tokens`. The questions are model-written; the passages are CPython's manual and source.
"""

import inspect
import itertools
import random
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.load_generator import ChatBody, LoadResult

_AUDIENCES = ["a student", "an engineer", "my grandmother", "a journalist", "a tourist", "a nurse"]
_STYLES = ["Be brief.", "Be thorough.", "Use plain words.", "Be friendly.", "Be formal."]
_TEXT_TASKS = [
    "Copy this text exactly, correcting any spelling mistakes:\n\n{}",
    "Passage:\n{}\n\nQuote the passage above word for word.",
]
_CODE_TASK = "```python\n{}```\n\nWrite this function again, with a comment added at the top."


@dataclass(frozen=True)
class Workload:
    name: str
    build_prompts: Callable[[bool], list[str]]  # True selects the tuning split
    request_count: int
    max_tokens: int
    stream_count: int = 1
    temperatures: tuple[float, ...] = (0, 0.7)
    measures_first_token: bool = False

    @property
    def unit(self) -> str:
        return "s" if self.measures_first_token else "tokens/s"

    def generate_batches(self, *, is_tuning: bool) -> Iterator[list[ChatBody]]:
        prompts = iter(self.build_prompts(is_tuning))
        while batch := list(itertools.islice(prompts, self.request_count)):
            yield [
                {
                    "messages": [{"role": "user", "content": prompt}],
                    "max_tokens": self.max_tokens,
                    "temperature": temperature,
                    "top_k": 0,  # llama.cpp would otherwise sample from fewer tokens than vLLM
                    "top_p": 1,
                    "min_p": 0,
                }
                for prompt, temperature in zip(batch, itertools.cycle(self.temperatures))
            ]

    def compute_metric(self, timing: LoadResult) -> float:
        if self.measures_first_token:
            return statistics.mean(timing.first_token_seconds)
        return timing.token_count / timing.seconds


def _select_split(items: list[str], is_tuning: bool) -> list[str]:
    half = items[0 if is_tuning else 1 :: 2]
    random.Random(0).shuffle(half)
    return half


def _load_questions(is_tuning: bool) -> list[str]:
    return _select_split(
        Path(__file__).with_name("questions.txt").read_text().splitlines(), is_tuning
    )


def _create_question_variants(prefix: str) -> Callable[[bool], list[str]]:
    """Expand each question into variants. A distinct `prefix` per workload avoids cache hits."""
    return lambda is_tuning: [
        f"{prefix} {audience}: {question} {style}"
        for audience, style in itertools.product(_AUDIENCES, _STYLES)
        for question in _load_questions(is_tuning)
    ]


def get_manual_passages(passage_length: int) -> list[str]:
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    prose = [p for p in dict.fromkeys(paragraphs) if len(p) > 150 and not re.search("[|>=*]", p)]
    text = " ".join(prose)
    chunks = [
        text[offset : offset + passage_length]
        for offset in range(0, len(text) - passage_length, passage_length)
    ]
    return [chunk.partition(". ")[2].rpartition(". ")[0] + "." for chunk in chunks]


def _build_quoting_prompts(is_tuning: bool) -> list[str]:
    passages = _select_split(
        [passage for passage in get_manual_passages(900) if len(passage) > 600], is_tuning
    )
    functions = [
        f for m in (statistics, inspect) for f in vars(m).values() if inspect.isfunction(f)
    ]
    sources = [inspect.getsource(f) for f in functions if f.__module__ in ("statistics", "inspect")]
    code = _select_split([source for source in sources if 450 < len(source) < 900], is_tuning)
    texts = (task.format(text) for task, text in zip(itertools.cycle(_TEXT_TASKS), passages))
    return [p for source in code for p in (next(texts), next(texts), _CODE_TASK.format(source))]


def _build_long_prompts(is_tuning: bool) -> list[str]:
    return [
        f"{passage}\n\nSummarize this."
        for passage in _select_split(get_manual_passages(4800), is_tuning)
    ]


CHAT = Workload("one chat stream", _load_questions, request_count=4, max_tokens=64)
QUOTING = Workload(
    "quoting, greedy", _build_quoting_prompts, request_count=3, max_tokens=128, temperatures=(0,)
)
SAMPLED_QUOTING = Workload(
    "quoting, sampled",
    lambda is_tuning: _build_quoting_prompts(is_tuning)[::-1],
    3,
    128,
    temperatures=(0.7,),
)
CONCURRENT_CHAT = Workload(
    "16 streams",
    _create_question_variants("Answer for"),
    request_count=16,
    max_tokens=48,
    stream_count=16,
)
LONG_PROMPT = Workload(
    "1,000-token prompt",
    _build_long_prompts,
    request_count=2,
    max_tokens=1,
    measures_first_token=True,
)
# At this temperature text does not repeat itself, so no draft is ever right.
UNDRAFTABLE = Workload("one stream", _create_question_variants("From"), 4, 64, temperatures=(1.8,))
UNDRAFTABLE_STREAMS = Workload(
    "16 streams", _create_question_variants("For"), 16, 48, 16, temperatures=(1.8,)
)
HIGH_CONCURRENCY = Workload(
    "256 streams",
    _create_question_variants("Help"),
    request_count=256,
    max_tokens=32,
    stream_count=256,
)
