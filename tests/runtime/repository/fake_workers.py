"""Workers that record their messages in place of engines."""

import asyncio

from llm_core.errors import EngineError
from llm_runtime.engines.interface import EngineInfo, SwapResult
from llm_runtime.engines.ipc import DropTokenizerRequest, DropWeightsRequest


class FakeWorker:
    def __init__(self, supply):
        self._supply = supply
        self.crash_event = asyncio.Event()

    async def load(self, config):
        self.settings = config.settings
        await self._supply.run_operation("start", config.model_key)
        return EngineInfo("generate", "cuda", 100, 100, False, can_swap=True)

    async def swap(self, config, *, keep_weights):
        operation = "swap" if keep_weights else "replace"
        return await self._supply.run_operation(operation, config.model_key) or SwapResult()

    def send(self, message):
        if isinstance(message, DropWeightsRequest):
            self._supply.operations.append(f"drop {message.weights_key}")
        elif isinstance(message, DropTokenizerRequest):
            self._supply.operations.append(f"drop tokenizer {message.model_key}")

    async def receive_step(self):
        await self.crash_event.wait()
        raise EngineError("the engine crashed")

    def stop(self):
        self._supply.operations.append("stop")

    def close(self):
        pass


class FakeSupply:
    def __init__(self):
        self.operations, self.outcomes, self.workers = [], {}, []

    def take_worker(self):
        self.workers.append(FakeWorker(self))
        return self.workers[-1]

    def start_spare(self):
        pass

    async def run_operation(self, operation, name):
        self.operations.append(f"{operation} {name}")
        outcome = self.outcomes.pop(f"{operation} {name}", None)
        if isinstance(outcome, Exception):
            raise outcome
        return await outcome.wait() if isinstance(outcome, asyncio.Event) else outcome
