"""The `run` entry point: the model images' default command, and `llmservice serve`."""

import contextlib
import os
import sys
from collections.abc import Sequence

from llm_core.contracts import container
from llm_core.errors import LLMServiceError
from llm_core.settings import read_settings
from llm_core.settings.reference import format_help


def main(args: Sequence[str] | None = None) -> None:
    """Start the runtime. On an LLMServiceError, write the termination message and exit."""
    args = sys.argv[1:] if args is None else args
    if "--help" in args or "-h" in args:
        print(format_help())
        return
    try:
        settings = read_settings(args, os.environ)
        from llm_runtime.server.launch import launch_runtime

        launch_runtime(settings)
    except LLMServiceError as error:
        message = " ".join(str(error).split())
        # The kubelet creates this file. Mode "r+" avoids creating it outside Kubernetes.
        with contextlib.suppress(OSError), open(container.TERMINATION_LOG, "r+") as log:  # noqa: PTH123
            log.write(message)
        sys.exit(f"error: {message}")


if __name__ == "__main__":
    main()
