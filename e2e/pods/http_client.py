"""Sends a request and records its response. It never retries, so every failure is visible."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import requests

_REQUEST_TIMEOUT_SECONDS = 400
_ROUTE_TIMEOUT_SECONDS = 120


@dataclass
class ClientRequest:
    path: str
    body: dict[str, Any] | None = None
    """None makes the request a GET."""
    disconnect_after: int | None = None
    """The number of deltas after which the client disconnects."""
    url: str | None = None
    """Replaces the client's base URL."""


@dataclass
class RecordedResponse:
    sent_at: float
    first_delta_at: float | None = None
    ended_at: float | None = None
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    """None if the response is complete and successful."""
    json_body: Any = None
    """The parsed body of a non-streaming response."""
    deltas: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    model: str | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    def add_chunk(self, chunk: dict[str, Any]) -> None:
        if "error" in chunk:
            raise EOFError(chunk["error"])
        if "id" in chunk and chunk["id"] not in self.ids:
            self.ids.append(chunk["id"])
        self.model = chunk.get("model", self.model)
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk.get("choices", ()):
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            message = choice.get("delta") or choice.get("message") or {}
            if delta := message.get("content") or choice.get("text"):
                self.deltas.append(delta)
                self.first_delta_at = self.first_delta_at or time.time()


def send_request(
    session: requests.Session,
    url: str,
    api_key: str | None,
    request: ClientRequest,
    on_chunk: Callable[[RecordedResponse], None] = lambda _: None,
) -> RecordedResponse:
    recorded = RecordedResponse(sent_at=time.time())
    try:
        with session.request(
            "GET" if request.body is None else "POST",
            (request.url or url) + request.path,
            json=request.body,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            stream=True,
            timeout=_REQUEST_TIMEOUT_SECONDS,
        ) as response:
            recorded.status = response.status_code
            recorded.headers = dict(response.headers.lower_items())
            if "text/event-stream" in recorded.headers.get("content-type", ""):
                _read_stream(response, recorded, request.disconnect_after, on_chunk)
            elif response.ok:
                recorded.json_body = response.json()
                recorded.add_chunk(recorded.json_body)
            else:
                recorded.error = f"{response.status_code} {response.text}"
    except (OSError, EOFError, ValueError) as error:
        recorded.error = repr(error)
    recorded.ended_at = time.time()
    return recorded


def _read_stream(
    response: requests.Response,
    recorded: RecordedResponse,
    disconnect_after: int | None,
    on_chunk: Callable[[RecordedResponse], None],
) -> None:
    is_done = False
    for line in response.iter_lines():  # read to EOF, or the connection is not reused
        if line == b"data: [DONE]":
            is_done = True
        elif line.startswith(b"data:"):
            recorded.add_chunk(json.loads(line.removeprefix(b"data:")))
            on_chunk(recorded)
            if len(recorded.deltas) == disconnect_after:
                return
    if not (is_done and recorded.finish_reason):
        raise EOFError(f"the stream was truncated after {len(recorded.deltas)} deltas")


def wait_for_route(url: str) -> None:
    """Wait until `url` is reachable: a pod is ready before kube-proxy routes to it on each node."""
    deadline = time.monotonic() + _ROUTE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if requests.get(f"{url}/ready", timeout=1).ok:
                return
        time.sleep(0.1)
