"""Helpers to run commands and poll for conditions."""

import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from llm_core.errors import LLMServiceError

type CommandArg = str | Path


class SetupError(LLMServiceError):
    """A step of setting up or using the local cluster failed."""


def run_command(*command: CommandArg, stdin: str | IO[bytes] = "") -> str:
    """Run `command` and return its stdout. On failure, raise SetupError with its last lines."""
    text, stream = (stdin, None) if isinstance(stdin, str) else (None, stdin)
    try:
        result = subprocess.run(command, input=text, stdin=stream, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise SetupError(f"{command[0]} is not installed") from error
    if result.returncode:
        output_tail = [*result.stdout.splitlines()[-15:], *result.stderr.splitlines()[-15:]]
        raise SetupError(f"`{shlex.join(map(str, command))}` failed:\n" + "\n".join(output_tail))
    return result.stdout


def is_command_successful(*command: CommandArg) -> bool:
    try:
        run_command(*command)
    except SetupError:
        return False
    return True


def wait_for[T](
    description: str, probe: Callable[[], T | None], *, timeout_seconds: float = 120
) -> T:
    """Poll `probe` until it returns a truthy value, and return that. A SetupError is retried."""
    start_time = time.monotonic()
    while True:
        detail = ""
        try:
            if result := probe():
                return result
        except SetupError as error:
            detail = f": {error}"
        elapsed = time.monotonic() - start_time
        if elapsed > timeout_seconds:
            raise SetupError(
                f"timed out after {timeout_seconds:g} s waiting for {description}{detail}"
            )
        time.sleep(min(0.1 + elapsed / 5, 2))  # back off: probes compete for the CPU
