"""A simulated replica: continuous batching, chunked prefill, and an LRU prefix cache."""

import zlib
from collections import OrderedDict, deque
from dataclasses import dataclass, field

CHARACTERS_PER_TOKEN = 4
_BLOCK_TOKENS = 16
_STEP_TOKENS = 2048


@dataclass(frozen=True)
class StepCosts:
    """The seconds that one step takes."""

    step: float
    decode_token: float
    prefill_token: float


@dataclass(eq=False)
class SimulatedRequest:
    prompt: str
    completion: str
    pending_prefill_tokens: int = 0
    generated_token_count: int = 0
    blocks: list[int] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return self.generated_token_count >= count_tokens(self.completion)


def count_tokens(text: str) -> int:
    return len(text) // CHARACTERS_PER_TOKEN


class SimulatedEngine:
    def __init__(
        self,
        costs: StepCosts,
        cache_tokens: int,
        slowdown: float = 1,
        shared_cache: set[int] | None = None,
    ) -> None:
        """`shared_cache` is an unbounded prefix cache of all replicas, for the upper bound."""
        self._shared_cache = shared_cache
        self.waiting: deque[SimulatedRequest] = deque()
        self.running: list[SimulatedRequest] = []
        self._costs, self._slowdown = costs, slowdown
        self._capacity = cache_tokens // _BLOCK_TOKENS
        self._reference_counts: dict[int, int] = {}
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._decoding: list[SimulatedRequest] = []

    def begin_step(self) -> float:
        """Schedule one step and return its duration in seconds."""
        self._decoding = [request for request in self.running if request.generated_token_count]
        decode_count, budget = len(self._decoding), _STEP_TOKENS
        prefilling = deque(request for request in self.running if not request.generated_token_count)
        while budget and (request := prefilling.popleft() if prefilling else self._admit_request()):
            prefill_count = min(request.pending_prefill_tokens, budget)
            request.pending_prefill_tokens, budget = (
                request.pending_prefill_tokens - prefill_count,
                budget - prefill_count,
            )
            if not request.pending_prefill_tokens:
                self._decoding.append(request)
        costs, prefill_count = self._costs, _STEP_TOKENS - budget
        return self._slowdown * (
            costs.step + decode_count * costs.decode_token + prefill_count * costs.prefill_token
        )

    def end_step(self) -> list[SimulatedRequest]:
        """Finish the step and return the requests that generated a token."""
        for request in self._decoding:
            request.generated_token_count += 1
            if request.is_done:
                self.running.remove(request)
                self._release_blocks(request.blocks)
        return self._decoding

    def _admit_request(self) -> SimulatedRequest | None:
        if not self.waiting:
            return None
        request = self.waiting[0]
        blocks = request.blocks = request.blocks or _hash_blocks(
            request.prompt + request.completion
        )
        is_limited = self._shared_cache is None
        if (
            is_limited
            and self.running
            and len(self._reference_counts.keys() | blocks) > self._capacity
        ):
            return None
        cached = self._evictable_blocks if self._shared_cache is None else self._shared_cache
        miss_indices = (
            n for n, b in enumerate(blocks) if b not in self._reference_counts and b not in cached
        )
        request.pending_prefill_tokens = max(
            1, count_tokens(request.prompt) - _BLOCK_TOKENS * next(miss_indices, len(blocks))
        )
        if self._shared_cache is not None:
            self._shared_cache.update(blocks)
        for block in blocks:
            self._evictable_blocks.pop(block, None)
            self._reference_counts[block] = self._reference_counts.get(block, 0) + 1
        while (
            self._evictable_blocks
            and len(self._evictable_blocks) + len(self._reference_counts) > self._capacity
        ):
            self._evictable_blocks.popitem(last=False)
        self.running.append(self.waiting.popleft())
        return request

    def _release_blocks(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # as in vLLM, a prompt's end is evicted before its start
            self._reference_counts[block] -= 1
            if not self._reference_counts[block]:
                del self._reference_counts[block]
                self._evictable_blocks[block] = None


def _hash_blocks(text: str) -> list[int]:
    data, size, digest = text.encode(), _BLOCK_TOKENS * CHARACTERS_PER_TOKEN, 0
    starts = range(0, len(data) - size + 1, size)
    return [digest := zlib.crc32(data[start : start + size], digest) for start in starts]
