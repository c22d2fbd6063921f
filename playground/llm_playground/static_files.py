"""The page's files, and the headers that keep a browser from running or fetching anything else."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llm_core.http import asgi
from llm_core.http.asgi import Headers, Scope, Send

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".txt": b"text/plain; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'",
    b"script-src 'self'",
    b"style-src 'self'",
    b"connect-src 'self'",
    b"img-src 'self' data:",
    b"base-uri 'none'",
    b"form-action 'none'",
    b"frame-ancestors 'none'",
    b"require-trusted-types-for 'script'",  # so even a slip such as innerHTML throws
    b"trusted-types 'none'",
)
_RESPONSE_HEADERS = [
    (b"content-security-policy", b"; ".join(_CONTENT_SECURITY_POLICY)),
    (b"x-content-type-options", b"nosniff"),
    (b"x-dns-prefetch-control", b"off"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-cache"),  # asked for again each time, so an upgrade mixes no versions
]


class StaticFile(NamedTuple):
    content: bytes
    media_type: bytes
    etag: bytes

    async def send(self, scope: Scope, send: Send) -> None:
        headers: Headers = [
            *_RESPONSE_HEADERS,
            (b"content-type", self.media_type),
            (b"etag", self.etag),
        ]
        if self.etag in dict(scope["headers"]).get(b"if-none-match", b""):
            await send({"type": "http.response.start", "status": 304, "headers": headers})
            await send({"type": "http.response.body", "body": b""})
        else:
            await asgi.send_response(send, 200, headers, self.content)


@cache
def load_static_files() -> dict[str, StaticFile]:
    """By their paths in a URL. No request's path ever reaches the file system."""
    files_by_path = {
        f"/playground/{path.relative_to(_STATIC_DIRECTORY).as_posix()}": _read_static_file(path)
        for path in _STATIC_DIRECTORY.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }
    files_by_path["/"] = files_by_path.pop("/playground/index.html")
    return files_by_path


def _read_static_file(path: Path) -> StaticFile:
    content = path.read_bytes()
    return StaticFile(content, _MEDIA_TYPES[path.suffix], b'"%b"' % _hash_content(content))


def _hash_content(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:20].encode()
