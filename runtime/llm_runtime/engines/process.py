"""The engine process: loads the model, then runs the step loop until the server disconnects."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, cast

from llm_core.errors import EngineError, LLMServiceError, ModelError, RequestError
from llm_core.logs import configure_logging
from llm_core.model_files.fingerprint import verify_fingerprint
from llm_runtime.engines import import_engine_package, ipc
from llm_runtime.engines.interface import (
    AudioRequest,
    Engine,
    EngineConfig,
    EngineOutput,
    EngineRequest,
    RequestFailure,
    StepOutput,
    SwappingEngine,
)

log = logging.getLogger("llm_runtime.engine")


class _PreparedRequest(NamedTuple):
    request: EngineRequest
    result: Any  # the result of `Engine.prepare`, or a RequestFailure


InputQueue = SimpleQueue[ipc.MessageToEngine | _PreparedRequest]


class _EngineLoop:
    def __init__(
        self,
        engine: Engine[Any],
        input_queue: InputQueue,
        send: Callable[[ipc.MessageFromEngine], None],
    ) -> None:
        self._engine = engine
        self._input_queue = input_queue
        self._send = send
        # Grammars, images and audio are slow to prepare, and must not block the running requests.
        self._prepare_executor = ThreadPoolExecutor(1)
        self._preparing_ids: set[int] = set()

    def run(self) -> NoReturn:
        while True:
            while not self._input_queue.empty() or not self._engine.has_work():
                self._handle_message(self._input_queue.get())
            self._send(self._engine.step())

    def _handle_message(self, message: ipc.MessageToEngine | _PreparedRequest) -> None:
        match message:
            case EngineRequest() as request:
                self._preparing_ids.add(request.id)
                if request.grammar or request.images or isinstance(request, AudioRequest):
                    self._prepare_executor.submit(self._prepare_request, request)
                else:
                    self._prepare_request(request)
            case ipc.AbortRequest(id=request_id) if request_id in self._preparing_ids:
                self._preparing_ids.remove(request_id)
            case ipc.AbortRequest(id=request_id):
                self._engine.abort(request_id)
            case _PreparedRequest(request, result) if request.id in self._preparing_ids:
                self._preparing_ids.remove(request.id)
                self._add_request(request, result)
            case ipc.SwapRequest(engine_config, keep_weights):
                engine = cast(SwappingEngine, self._engine)
                self._send(engine.swap_model(engine_config, keep_weights=keep_weights))
            case ipc.DropWeightsRequest(weights_key):
                cast(SwappingEngine, self._engine).drop_weights(weights_key)
            case ipc.DropTokenizerRequest(model_key):
                cast(SwappingEngine, self._engine).drop_tokenizer(model_key)

    def _add_request(self, request: EngineRequest, result: Any) -> None:
        if request.adapter and not isinstance(result, RequestFailure):
            try:
                self._engine.load_adapter(request.adapter)
            except ModelError as error:
                # A client error, since a router would eject the replica for a server error.
                result = RequestFailure(str(error), is_bad_request=True, param="model")
        if isinstance(result, RequestFailure):
            output = EngineOutput(request.id, finish_reason="error", failure=result)
            self._send(StepOutput([output]))
        elif result is None:
            self._send(StepOutput([EngineOutput(request.id, finish_reason="stop")]))
        else:
            self._engine.add(result)

    def _prepare_request(self, request: EngineRequest) -> None:
        if request.id not in self._preparing_ids:
            return
        try:
            is_load_only = request.adapter and not request.token_ids
            result = None if is_load_only else self._engine.prepare(request)
        except RequestError as error:
            result = RequestFailure(str(error), is_bad_request=True, param=error.param)
        except Exception as error:  # nothing has entered the engine, so only this request fails
            result = RequestFailure(
                f"the engine cannot process this request: {error}", is_bad_request=True
            )
        self._input_queue.put(_PreparedRequest(request, result))


def _read_messages(connection: socket.socket, input_queue: InputQueue) -> None:
    stream = connection.makefile("rb")
    try:
        while True:
            input_queue.put(ipc.read_from_server(stream))
    finally:
        _terminate_process_group()


def _terminate_process_group() -> None:
    """Terminate this process and its tensor-parallel ranks, so that none keeps holding a GPU."""
    os.killpg(0, signal.SIGTERM)


@contextlib.contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable garbage collection during the block, then freeze the objects that it created.

    An engine's imports create a million long-lived objects. Scanning them would take a quarter of
    the startup time.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def main(engine_name: str, file_descriptor: str) -> None:
    configure_logging()
    connection = socket.socket(fileno=int(file_descriptor))
    connection.set_inheritable(False)
    input_queue: InputQueue = SimpleQueue()
    threading.Thread(target=_read_messages, args=(connection, input_queue), daemon=True).start()

    send_lock = threading.Lock()

    def send(message: ipc.MessageFromEngine) -> None:
        with send_lock:
            connection.sendall(ipc.encode_frame(message))

    def handle_thread_exception(hook_args: threading.ExceptHookArgs) -> None:
        """Report a monitor thread's EngineError to the server, then terminate."""
        if not isinstance(hook_args.exc_value, EngineError):
            threading.__excepthook__(hook_args)
            return
        send(ipc.FatalErrorMessage(str(hook_args.exc_value)))
        _terminate_process_group()

    threading.excepthook = handle_thread_exception
    try:
        with suspend_garbage_collection():
            load_engine = import_engine_package(engine_name).import_engine()
        while isinstance(engine_config := input_queue.get(), ipc.PingMessage):
            send(engine_config)
        assert isinstance(engine_config, EngineConfig)
        engine = load_engine(engine_config)
        verify_fingerprint(os.environ)  # the files may have changed while they were read
        send(engine.info)
        _EngineLoop(engine, input_queue, send).run()
    except LLMServiceError as error:
        send(ipc.FatalErrorMessage(str(error)))
    except BaseException as error:
        log.exception("The engine failed")
        send(ipc.FatalErrorMessage(f"the engine failed: {type(error).__name__}: {error}"))
    finally:
        _terminate_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
