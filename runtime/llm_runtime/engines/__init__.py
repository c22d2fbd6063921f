"""The inference engines, and the processes that isolate them from the HTTP server.

`interface` defines what the `vllm` and `deepspeed` packages implement. In the server process,
`pool` queues requests and dispatches them to workers. Each `worker` starts one engine `process`,
and exchanges `ipc` messages with it over a socket pair.
"""

import importlib
from typing import cast

from llm_runtime.engines.interface import EnginePackage


def import_engine_package(name: str) -> EnginePackage:
    """Import an engine's entry points, without its slow dependencies."""
    return cast(EnginePackage, importlib.import_module(f"{__name__}.{name}"))
