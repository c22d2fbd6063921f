"""The interface between the scheduler and the runners."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from llm_core.openai.tasks import Task
from llm_runtime.engines.adapter_cache import AdapterStore
from llm_runtime.quantization.int8 import Tensor

MAX_PREFILL_TOKENS_PER_STEP = 512


class ScheduledChunk(NamedTuple):
    """The tokens of one sequence that are computed in one step."""

    id: int
    token_ids: list[int]
    start: int  # the position of the first token
    blocks: list[int]
    encoder_token_ids: list[int]  # the encoder's input, if the model has an encoder
    logits_to_keep: int = 1  # how many of the last tokens need logits
    adapter: str | None = None  # its `AdapterRef.key`
    prompt_length: int = 1  # for Qwen 1's dynamic NTK scaling
    second_segment_start: int | None = None  # for a cross-encoder's token types

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True)
class RunnerCapabilities:
    task: Task
    device: str
    vocabulary_size: int
    context_length: int
    block_count: int  # shared by all running sequences
    cache_bytes: int = 0
    is_paged: bool = False  # required for chunked prefill and for rolling back drafts
    supports_prefix_caching: bool = False
    decoder_start_token_id: int | None = None  # of an encoder-decoder model
    should_normalize: bool = False
    supported_dimensions: Container[int] = ()  # the sizes to which an embedding may be truncated


class ModelRunner(Protocol):
    capabilities: RunnerCapabilities
    adapters: AdapterStore

    def split_batch(self, chunks: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
        """Group `chunks` into micro-batches, each of which is one forward pass."""

    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        """Run one pass. Return each chunk's last `logits_to_keep` logits, or its embedding."""

    def free_sequence(self, sequence_id: int) -> None:
        """Free the state that the runner keeps for a sequence outside the KV cache blocks."""
