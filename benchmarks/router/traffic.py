"""Closed-loop traffic patterns: each user sends a request, reads the completion, and repeats.

The text is random words from CPython's manual, so nothing is shared by chance.
"""

import functools
import random
from collections.abc import Callable, Generator
from dataclasses import dataclass

from benchmarks.router.simulated_engine import CHARACTERS_PER_TOKEN
from benchmarks.workloads import get_manual_passages

Messages = list[dict[str, str]]
UserScript = Generator[Messages, str, None]  # receives the completion of each request


@dataclass(frozen=True)
class TrafficPattern:
    name: str
    create_user: Callable[[random.Random, "SharedTexts"], UserScript]
    first_replica_slowdown: float = 1


@dataclass(frozen=True)
class SharedTexts:
    """The texts that users share."""

    short_system_prompt: str
    long_system_prompt: str
    documents: list[str]

    @classmethod
    def generate(cls, rng: random.Random, replica_count: int) -> "SharedTexts":
        documents = [generate_text(rng, 1500, 2500) for _ in range(3 * replica_count)]
        return cls(generate_text(rng, 150, 150), generate_text(rng, 1500, 1500), documents)


def generate_text(rng: random.Random, min_tokens: int, max_tokens: int) -> str:
    length = rng.randint(min_tokens, max_tokens)
    return " ".join(rng.choices(_load_words(), k=length))[: length * CHARACTERS_PER_TOKEN]


def join_messages(messages: Messages) -> str:
    return "".join(f"{each['role']}: {each['content']}\n" for each in messages) + "assistant: "


@functools.cache
def _load_words() -> list[str]:
    words = " ".join(get_manual_passages(10_000)).split()
    return [word for word in words if word.isascii() and word.isalpha()]


def _build_message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _generate_conversations(rng: random.Random, texts: SharedTexts) -> UserScript:
    turns = rng.randint(1, 16)  # so that users do not all start new conversations at once
    while True:
        messages = [_build_message("system", texts.short_system_prompt)]
        for _ in range(turns):
            messages = [*messages, _build_message("user", generate_text(rng, 40, 200))]
            messages = [*messages, _build_message("assistant", (yield messages))]
        turns = rng.randint(8, 16)


def _generate_system_prompt_requests(rng: random.Random, texts: SharedTexts) -> UserScript:
    while True:
        yield [
            _build_message("system", texts.long_system_prompt),
            _build_message("user", generate_text(rng, 20, 200)),
        ]


def _generate_document_requests(rng: random.Random, texts: SharedTexts) -> UserScript:
    zipf = [1 / rank for rank in range(1, len(texts.documents) + 1)]
    while True:
        (document,) = rng.choices(texts.documents, zipf)
        yield [_build_message("user", f"{document}\n\n{generate_text(rng, 20, 60)}")]


def _generate_unshared_requests(rng: random.Random, texts: SharedTexts) -> UserScript:
    while True:
        yield [_build_message("user", generate_text(rng, 50, 1000))]


CONVERSATIONS = TrafficPattern("long conversations", _generate_conversations)
TRAFFIC_PATTERNS = {
    "conversations": CONVERSATIONS,
    "system": TrafficPattern("one shared system prompt", _generate_system_prompt_requests),
    "documents": TrafficPattern("a few hot documents", _generate_document_requests),
    "unshared": TrafficPattern("no sharing", _generate_unshared_requests),
    "slow": TrafficPattern(
        "conversations, one slow replica", _generate_conversations, first_replica_slowdown=4
    ),
}
