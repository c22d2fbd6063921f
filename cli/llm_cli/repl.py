"""The read-eval-print loop of `llmservice chat`."""

import contextlib
import re
import sys
from typing import Any

from llm_cli.chat_client import ChatClient
from llm_core.errors import LLMServiceError

with contextlib.suppress(ImportError):
    import readline  # noqa: F401  # gives `input` line editing and history

# Model output is untrusted: escape sequences could move the cursor or set the window title.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_repl(client: ChatClient, options: dict[str, Any], system: str | None, debug: bool) -> None:
    """Read user messages from stdin and stream the completions, until EOF or /exit."""
    initial_messages = [{"role": "system", "content": system}] if system else []
    messages = initial_messages
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        _print_to_stderr(
            f"{options['model']}: Ctrl-C cancels a response, /clear resets, Ctrl-D exits."
        )
    while (line := _read_line("> " if is_interactive else "")) not in (None, "/exit"):
        if line == "/clear":
            messages = initial_messages
        elif line:
            request_messages = [*messages, {"role": "user", "content": line}]
            try:
                completion = _stream_completion(
                    client, {**options, "messages": request_messages}, debug
                )
            except LLMServiceError as error:
                if not is_interactive:
                    raise
                _print_to_stderr(f"error: {error}")
            else:
                messages = (
                    [*request_messages, {"role": "assistant", "content": completion}]
                    if completion
                    else messages
                )


def _read_line(prompt: str) -> str | None:
    """Return one line of input: None at EOF, and an empty string on Ctrl-C."""
    try:
        return input(prompt).strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        print()
        return ""


def _stream_completion(client: ChatClient, request: dict[str, Any], debug: bool) -> str:
    """Print a completion as it streams, and return its text. Ctrl-C cancels it."""
    completion = ""
    with contextlib.suppress(KeyboardInterrupt):
        if debug:
            _print_to_stderr(f"prompt: {client.render_prompt(request)!r}")
        with contextlib.closing(client.stream_chat(request)) as chunks:
            for chunk in chunks:
                delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
                _print_to_stderr(delta.get("reasoning_content") or "", end="")
                completion += (content := delta.get("content") or "")
                print(_CONTROL_CHARACTERS.sub("", content), end="", flush=True)
    print()
    return completion


def _print_to_stderr(text: str, end: str = "\n") -> None:
    print(_CONTROL_CHARACTERS.sub("", text), end=end, file=sys.stderr, flush=True)
