"""The entry point of each tensor-parallel rank other than rank 0."""

import contextlib
import sys
from multiprocessing.connection import Connection

from llm_core.errors import LLMServiceError
from llm_core.logs import configure_logging
from llm_runtime.engines.deepspeed import prepare_environment
from llm_runtime.engines.process import suspend_garbage_collection


def main(file_descriptor: str) -> None:
    configure_logging()
    prepare_environment()
    leader_connection = Connection(int(file_descriptor))
    with suspend_garbage_collection():
        from llm_runtime.engines.deepspeed import loading, tensor_parallel

    try:
        tensor_parallel.run_follower(
            leader_connection, loading.get_device_type(), loading.load_runner
        )
    except Exception as error:
        cause = str(error) if isinstance(error, LLMServiceError) else repr(error)
        with contextlib.suppress(OSError):  # the leader may have exited first
            leader_connection.send(cause)


if __name__ == "__main__":
    main(*sys.argv[1:])
