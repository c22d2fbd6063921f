"""Runs the runtime as a child process, on a free loopback port."""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from llm_core.errors import EngineError

_POLL_INTERVAL_SECONDS = 0.02


class LocalServer:
    """A runtime process that stops when this context manager or its parent process exits."""

    def __init__(
        self,
        args: Sequence[str],
        environment: Mapping[str, str] = {},
        *,
        require_api_key: bool = False,
    ) -> None:
        """Start the server.

        `require_api_key` generates an API key, so that other local users cannot call the server.
        """
        self.api_key = secrets.token_urlsafe() if require_api_key else None
        self._log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115  # closed in __exit__
        listen_flags = ["--host", "127.0.0.1", "--port", "0"]
        self.process = self._spawn_process(
            [sys.executable, "-P", "-m", __name__, *listen_flags, *args],
            {
                **os.environ,
                **environment,
                **({"OPENAI_API_KEYS": self.api_key} if self.api_key else {}),
            },
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGTERM)
        self.process.communicate()
        self._log_file.close()

    @property
    def log(self) -> str:
        return Path(self._log_file.name).read_text(errors="replace")

    @property
    def url(self) -> str:
        return self._wait_for_log_match(r"Listening on (\S+)\n")[1]

    def wait_until_ready(self) -> None:
        """Block until the model is loaded. Raises EngineError if the server exits first."""
        self._wait_for_log_match(r"INFO Ready\n")

    def _spawn_process(
        self, command: list[str], environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,  # EOF stops the server, even if this process is killed
            stdout=self._log_file,
            stderr=self._log_file,
            process_group=0,  # Ctrl-C must cancel a response, not stop the server
        )

    def _wait_for_log_match(self, pattern: str) -> re.Match[str]:
        while not (match := re.search(pattern, self.log)):
            if self.process.poll() is not None:
                last_line = self.log.strip().rpartition("\n")[2]
                raise EngineError(last_line.removeprefix("error: "))
            time.sleep(_POLL_INTERVAL_SECONDS)
        return match


def _stop_when_orphaned() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this blocks until EOF
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from llm_cli import run

    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    run.main()
