"""Dispatches requests to the workers in FIFO order, and routes their outputs to the callers."""

import asyncio
import itertools
import time
from array import array
from collections import deque
from collections.abc import Sequence

from llm_core.balancing import Balancer, InFlightRequest, Target, hash_prompt_blocks
from llm_core.errors import (
    EngineError,
    GenerationFailedError,
    RequestError,
    TooManyRequestsError,
    UnavailableError,
)
from llm_core.settings import Settings
from llm_core.telemetry.record import get_request_record
from llm_runtime.engines.interface import EngineInfo, EngineOutput, EngineRequest, RequestFailure
from llm_runtime.engines.ipc import AbortRequest
from llm_runtime.engines.worker import EngineWorker
from llm_runtime.metrics import RuntimeMetrics

_MAX_WAITING_MIB = 256
_BYTES_PER_TOKEN = 40  # an int object and its pointer in a list
# Unique across pools: after a swap, the engine may still be preparing an aborted request.
_request_ids = itertools.count(1)


class RequestGroup:
    """The sequences of one client request. Each is identified by its index in that request."""

    def __init__(self, requests: Sequence[EngineRequest], *, is_continuation: bool = False) -> None:
        self.is_continuation = is_continuation
        self.pending = deque(enumerate(requests))
        self.running: dict[int, tuple[InFlightRequest[_WorkerState], int]] = {}
        self.arrived_at = time.monotonic()
        self.size_bytes = _estimate_request_bytes(requests)
        self.record = get_request_record()
        self.record.adapter = adapter.name if (adapter := requests[0].adapter) else None
        self._pending_outputs: list[tuple[int, EngineOutput]] = []
        self._output_event = asyncio.Event()

    def add_output(self, index: int, output: EngineOutput) -> None:
        if output.token_ids:
            self.record.mark_first_token()
        self._pending_outputs.append((index, output))
        self._output_event.set()

    async def wait_for_outputs(self) -> list[tuple[int, EngineOutput]]:
        """Wait for outputs, and return all since the last call, so a slow reader catches up."""
        await self._output_event.wait()
        self._output_event.clear()
        outputs, self._pending_outputs = self._pending_outputs, []
        for _, output in outputs:
            if failure := output.failure:
                error_type = RequestError if failure.is_bad_request else GenerationFailedError
                raise error_type(failure.message, param=failure.param)
        return outputs


class _WorkerState(Target):
    """A worker and its running requests."""

    def __init__(self, worker_index: int, worker: EngineWorker) -> None:
        super().__init__(f"worker {worker_index}")
        self.worker = worker
        self.running: dict[int, tuple[RequestGroup, int]] = {}
        self.last_progress_time = 0.0
        self.cache_usage = 0.0


class WorkerPool:
    def __init__(
        self,
        workers: Sequence[EngineWorker],
        *,
        concurrency: int,
        max_waiting: int,
        metrics: RuntimeMetrics,
    ) -> None:
        self._worker_states = [
            _WorkerState(worker_index, worker) for worker_index, worker in enumerate(workers)
        ]
        self._balancer = Balancer()
        self._concurrency = concurrency
        self._max_waiting = max_waiting
        self._metrics = metrics
        self._queue: dict[RequestGroup, None] = {}  # an ordered set, for O(1) removal
        self._failure_message: str | None = None

    @property
    def waiting_count(self) -> int:
        return len(self._queue)

    @property
    def running_count(self) -> int:
        return sum(len(state.running) for state in self._worker_states)

    @property
    def cache_usage(self) -> float:
        return sum(state.cache_usage for state in self._worker_states) / len(self._worker_states)

    @property
    def last_progress_time(self) -> float:
        return max(state.last_progress_time for state in self._worker_states)

    @property
    def load(self) -> int:
        return self.waiting_count + self.running_count

    def submit(self, requests: Sequence[EngineRequest]) -> RequestGroup:
        """Queue the sequences of one client request. The caller must `close` the result."""
        if self._failure_message:
            raise UnavailableError(self._failure_message)
        if len(self._queue) >= self._max_waiting and not self._get_available_workers():
            raise TooManyRequestsError(
                f"the request queue is full ({len(self._queue)} requests, "
                f"limit MAX_WAITING={self._max_waiting}); try again shortly"
            )
        group = RequestGroup(requests)
        queued_bytes = sum(queued_group.size_bytes for queued_group in self._queue)
        if queued_bytes and queued_bytes + group.size_bytes > _MAX_WAITING_MIB << 20:
            raise TooManyRequestsError(
                f"too many long prompts and images are waiting ({queued_bytes >> 20} MiB, "
                f"limit {_MAX_WAITING_MIB} MiB including this request); try again shortly"
            )
        self._queue[group] = None
        self._dispatch_queued_requests()
        return group

    def submit_continuation(self, requests: Sequence[EngineRequest]) -> RequestGroup:
        """Queue more sequences of an admitted client request, ahead of the waiting requests."""
        if self._failure_message:
            raise UnavailableError(self._failure_message)
        group = RequestGroup(requests, is_continuation=True)
        self._queue = {group: None} | self._queue
        self._dispatch_queued_requests()
        return group

    def abort(self, group: RequestGroup, index: int) -> None:
        if index in group.running:
            worker_state, request_id = _release_slot(group, index)
            worker_state.worker.send(AbortRequest(request_id))
            self._dispatch_queued_requests()

    def close(self, group: RequestGroup) -> None:
        if group in self._queue and group.pending[0][0] == 0:  # no sequence was dispatched
            group.record.add_queue_time(time.monotonic() - group.arrived_at)
        self._queue.pop(group, None)
        for index in list(group.running):
            self.abort(group, index)

    async def run(self, stall_timeout: float) -> None:
        """Forward outputs until a worker exits or stalls; then fail all requests and raise."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._detect_stall(stall_timeout))
                for worker_state in self._worker_states:
                    tasks.create_task(self._forward_outputs(worker_state))
        except ExceptionGroup as errors:
            if isinstance(first_error := errors.exceptions[0], EngineError):
                self.fail(str(first_error))
            raise first_error from None

    def fail(self, message: str) -> None:
        """Fail all queued and running requests with `message`, and reject new ones."""
        self._failure_message = message
        running = [
            group
            for worker_state in self._worker_states
            for group, _ in worker_state.running.values()
        ]
        for group in [*self._queue, *running]:
            group.add_output(
                0, EngineOutput(0, finish_reason="error", failure=RequestFailure(message))
            )
        self._queue.clear()

    def _get_available_workers(self) -> list[_WorkerState]:
        return [
            worker_state
            for worker_state in self._worker_states
            if len(worker_state.running) < self._concurrency
        ]

    def _select_worker(
        self, request: EngineRequest, worker_states: list[_WorkerState]
    ) -> InFlightRequest[_WorkerState]:
        if len(self._worker_states) == 1:
            return InFlightRequest(worker_states[0], prefill_bytes=0)
        # The balancer measures text in bytes, and a 4-byte id is about the size of a token's text.
        token_bytes = memoryview(array("I", request.token_ids)).cast("B")
        return self._balancer.select_target(
            hash_prompt_blocks([token_bytes]).apply_salt(request.cache_salt.encode()), worker_states
        )

    def _dispatch_queued_requests(self) -> None:
        while self._queue and (worker_states := self._get_available_workers()):
            group = next(iter(self._queue))
            index, request = group.pending.popleft()
            if not group.pending:
                del self._queue[group]
            now = time.monotonic()
            if index == 0:
                if not group.is_continuation:
                    self._metrics.queue_time.observe(now - group.arrived_at)
                group.record.add_queue_time(now - group.arrived_at)
            in_flight = self._select_worker(request, worker_states)
            worker_state = in_flight.target
            if not worker_state.running:
                worker_state.last_progress_time = now
            request.id = next(_request_ids)
            worker_state.running[request.id] = group, index
            group.running[index] = in_flight, request.id
            worker_state.worker.send(request)

    async def _forward_outputs(self, worker_state: _WorkerState) -> None:
        while True:
            step = await worker_state.worker.receive_step()
            if step.has_progressed:
                worker_state.last_progress_time = time.monotonic()
            if step.cache_usage is not None:
                worker_state.cache_usage = step.cache_usage
            if step.drafted_count or step.accepted_count:
                self._metrics.drafted_tokens.inc(step.drafted_count)
                self._metrics.accepted_tokens.inc(step.accepted_count)
            for output in step.outputs:
                if output.id not in worker_state.running:
                    continue  # aborted while this step ran
                group, index = worker_state.running[output.id]
                group.add_output(index, output)
                if output.finish_reason:
                    _release_slot(group, index)
                elif output.prompt_tokens:
                    group.running[index][0].mark_prefill_done()
            self._dispatch_queued_requests()

    async def _detect_stall(self, stall_timeout: float) -> None:
        while True:
            await asyncio.sleep(min(1.0, stall_timeout / 2))
            stall_cutoff = time.monotonic() - stall_timeout
            if any(
                worker_state.running and worker_state.last_progress_time < stall_cutoff
                for worker_state in self._worker_states
            ):
                raise EngineError(
                    f"the engine has work and made no progress for {stall_timeout:g} s; "
                    "if its steps really take that long, raise STALL_TIMEOUT"
                )


def get_stall_timeout(settings: Settings, engine_info: EngineInfo) -> float:
    return settings.stall_timeout or (900 if engine_info.device == "cpu" else 120)


def _estimate_request_bytes(requests: Sequence[EngineRequest]) -> int:
    """Estimate the memory of `requests`, counting a prompt that several choices share once."""
    prompts = {id(request.token_ids): request for request in requests}.values()
    token_count = sum(len(request.token_ids) for request in prompts)
    token_count += sum(len(request.resumed_token_ids or ()) for request in requests)
    image_bytes = sum(len(image) for request in prompts for image in request.images)
    return _BYTES_PER_TOKEN * token_count + image_bytes


def _release_slot(group: RequestGroup, index: int) -> tuple[_WorkerState, int]:
    in_flight, request_id = group.running.pop(index)
    in_flight.finish()
    del in_flight.target.running[request_id]
    return in_flight.target, request_id
