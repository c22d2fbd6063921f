"""Replays decode passes as CUDA graphs, since launching their kernels takes longer than the work.

Batch shapes are rounded up, so that a few graphs cover every batch.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch

from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities, ScheduledChunk
from llm_runtime.engines.deepspeed.runners.micro_batches import BatchShape
from llm_runtime.engines.deepspeed.runners.paged_cache import PagedBatch
from llm_runtime.quantization.int8 import Tensor

log = logging.getLogger(__name__)

GraphFunction = Callable[[], Tensor]
ForwardFunction = Callable[[PagedBatch, list[ScheduledChunk], int], Tensor]

_MAX_GRAPH_TOKENS = 64  # each graph keeps its logits
_MAX_GRAPH_COUNT = 64
_MIN_GRAPH_KV_LENGTH = 256


class CudaGraphCache:
    def __init__(
        self, capabilities: RunnerCapabilities, capture: Callable[[GraphFunction], GraphFunction]
    ) -> None:
        self._capabilities = capabilities
        self._capture = capture
        self._graphs: dict[tuple[BatchShape, str | None], tuple[PagedBatch, GraphFunction]] = {}
        self._can_capture = True

    def run(self, forward: ForwardFunction, chunks: list[ScheduledChunk]) -> Tensor | None:
        """Return all columns' logits, valid until the next pass, or None if no graph applies."""
        shape = _round_up_shape(BatchShape.from_chunks(chunks), self._capabilities.context_length)
        if shape is None:
            return None
        key = shape, chunks[0].adapter
        if key not in self._graphs and self._can_capture:
            inputs = PagedBatch.from_chunks(chunks, shape).to(self._capabilities.device)
            try:
                replay = self._capture(partial(forward, inputs, chunks, shape.query_length))
            except RuntimeError as error:
                log.warning("No more CUDA graphs will be captured: %s", error)
                self._can_capture = False
                return None
            self._graphs[key] = inputs, replay
            self._can_capture = len(self._graphs) < _MAX_GRAPH_COUNT
        if key not in self._graphs:
            return None
        inputs, replay = self._graphs[key]
        for static_input, values in zip(inputs, PagedBatch.from_chunks(chunks, shape), strict=True):
            static_input.copy_(values)
        return replay()

    def discard_adapter(self, adapter: str) -> None:
        """Drop the graphs that read the tensors of `adapter`, which are about to be freed."""
        was_full = len(self._graphs) >= _MAX_GRAPH_COUNT
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[1] != adapter}
        if was_full:
            self._can_capture = len(self._graphs) < _MAX_GRAPH_COUNT


class CudaGraphCapturer:
    """Captures a function as a CUDA graph, and returns a function that replays it."""

    def __init__(self) -> None:
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: GraphFunction) -> GraphFunction:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # warm-up: libraries initialize on first use
            # A model that synchronizes with the GPU cannot be captured. Detect that safely here.
            torch.cuda.set_sync_debug_mode("error")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory_pool, stream=self._stream):
            result = function()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _round_up_shape(shape: BatchShape, context_length: int) -> BatchShape | None:
    batch_size = _round_up_to_power_of_two(shape.batch_size)
    query_length = _round_up_to_power_of_two(shape.query_length)
    kv_length = min(
        max(_round_up_to_power_of_two(shape.past_length + query_length), _MIN_GRAPH_KV_LENGTH),
        context_length,
    )
    rounded = BatchShape(batch_size, kv_length - query_length, query_length)
    is_small = batch_size * query_length <= _MAX_GRAPH_TOKENS and rounded.is_within_limits(
        context_length
    )
    return rounded if is_small and rounded.past_length >= shape.past_length else None


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
