"""Serves a directory as every repository of a Hugging Face Hub, at the revision `main`.

/sent-bytes counts the file content that it has sent, which is held from /pause until /resume.
"""

import hashlib
import json
import sys
import threading
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_LFS_SUFFIXES = (".safetensors", ".bin")


class FakeHub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], directory: Path) -> None:
        super().__init__(address, FakeHubHandler)
        self.directory = directory
        self.required_token: str | None = None
        """If set, files need it, but their listing does not, as in a gated repository."""
        self.sent_bytes = 0
        self.lock = threading.Lock()
        self.is_sending = threading.Event()
        self.is_sending.set()

    @cached_property
    def tree(self) -> list[dict[str, object]]:
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return [self._describe_file(path) for path in paths]

    def _describe_file(self, path: Path) -> dict[str, object]:
        content, name = path.read_bytes(), str(path.relative_to(self.directory))
        entry = {"type": "file", "path": name, "rfilename": name, "size": len(content)}
        if path.suffix not in _LFS_SUFFIXES:
            return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()}
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        return entry | {"oid": "0" * 40, "lfs": lfs}


class FakeHubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: FakeHub

    def do_GET(self) -> None:
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["sent-bytes"]:
                self._send_json(self.server.sent_bytes)
            case ["pause"]:
                self.server.is_sending.clear()
                self._send_json("paused")
            case ["resume"]:
                self.server.is_sending.set()
                self._send_json("resumed")
            case ["api", "models", _, _, "tree", _]:
                self._send_json(self.server.tree)
            case ["api", "models", owner, name, *rest] if rest[1:] in ([], ["main"], [COMMIT]):
                self._send_json({"id": f"{owner}/{name}", "sha": COMMIT})
            case [_, _, "resolve", _, *names]:
                self._send_file(self.server.directory.joinpath(*names))
            case _:
                self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, *_: object) -> None:
        pass

    def _send_json(self, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _send_file(self, path: Path) -> None:
        token = self.server.required_token
        if token and self.headers["Authorization"] != f"Bearer {token}":
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return
        self.server.is_sending.wait()
        size = path.stat().st_size
        requested = self.headers["Range"]
        start, last = map(int, (requested or f"=0-{size - 1}").partition("=")[2].split("-"))
        self.send_response(HTTPStatus.PARTIAL_CONTENT if requested else HTTPStatus.OK)
        self.send_header("Content-Range", f"bytes {start}-{last}/{size}")
        self.send_header("Content-Length", str(last + 1 - start))
        self.end_headers()
        with self.server.lock:
            self.server.sent_bytes += last + 1 - start
        with path.open("rb") as file:
            self.connection.sendfile(file, start, last + 1 - start)


if __name__ == "__main__":
    FakeHub((sys.argv[1], int(sys.argv[2])), Path(sys.argv[3])).serve_forever()
