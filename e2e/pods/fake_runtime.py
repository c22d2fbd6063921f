#!/usr/bin/env python3
"""A fast-starting fake of `run`, for scenarios that do not test the engine.

It streams the names of the model's files over RESPONSE_SECONDS. It exits with the text of the
variable FAULT, or of /tmp/fault once that exists. It allocates BALLAST_MIB MiB of memory. With
ERROR_STATUS, it passes its probes and answers every POST with that status.
"""

import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from llm_core.errors import ModelError
from llm_core.model_files.file_record import load_file_record
from llm_core.model_files.fingerprint import verify_fingerprint

_MODEL_ID = os.environ.get("MODEL_ID", "model")
_RESPONSE_SECONDS = float(os.environ.get("RESPONSE_SECONDS", "0"))
_FAULT_FILE = Path("/tmp/fault")


class FakeRuntimeHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        """Serve the probes and the model list."""
        if self.path not in ("/ready", "/health", "/v1/models"):
            self.send_error(404)
            return
        self._send_headers("application/json")
        self.wfile.write(json.dumps({"data": [{"id": _MODEL_ID}]}).encode())

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if status := os.environ.get("ERROR_STATUS"):
            self.send_error(int(status))
            return
        self._send_headers("text/event-stream")
        names = sorted(path.name for path in Path("/data/model").iterdir())
        for name in names:
            time.sleep(_RESPONSE_SECONDS / len(names))
            self._send_chunk(f"{name} ", finish_reason=None)
        self._send_chunk("", finish_reason="stop")
        # Routers always request the usage, and remove it unless the client did.
        if b'"include_usage"' in body:
            usage = {"prompt_tokens": len(body), "completion_tokens": len(names)}
            usage["total_tokens"] = sum(usage.values())
            self._send_event(choices=[], usage=usage)
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_: object) -> None:
        pass

    def _send_headers(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _send_chunk(self, text: str, finish_reason: str | None) -> None:
        choice = {"delta": {"content": text}, "finish_reason": finish_reason}
        self._send_event(choices=[choice])

    def _send_event(self, **fields: object) -> None:
        self.wfile.write(f"data: {json.dumps({'model': _MODEL_ID, **fields})}\n\n".encode())


class DrainingServer(ThreadingHTTPServer):
    daemon_threads = False
    timeout = 0.5


def exit_on_injected_fault() -> None:
    if fault := _FAULT_FILE.read_text() if _FAULT_FILE.exists() else os.environ.get("FAULT"):
        Path("/dev/termination-log").write_text(fault)
        sys.exit(fault)


def verify_files() -> None:
    """Verify the fingerprint as `run` does. The termination message comes from the log."""
    try:
        load_file_record(os.environ)
        verify_fingerprint(os.environ)
    except ModelError as error:
        sys.exit(f"error: {error}")


def main() -> None:
    verify_files()
    exit_on_injected_fault()
    _ballast = b"x" * 2**20 * int(os.environ.get("BALLAST_MIB", "0"))
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with DrainingServer(("", 8501), FakeRuntimeHandler) as server:
        while not stopping.is_set():
            server.handle_request()
            exit_on_injected_fault()


if __name__ == "__main__":
    main()
