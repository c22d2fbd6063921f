"""Reads a `multipart/form-data` body in place, so that a router never copies an upload.

The boundary is taken from the body's first line. Each part is found by one substring search.
"""

import re
from collections.abc import Iterator
from email.parser import BytesHeaderParser

from llm_core.errors import RequestError

MAX_PARTS = 64
MAX_FIELD_BYTES = 2**16
_MAX_HEADER_BYTES = 4096
_FIRST_DELIMITER_PATTERN = re.compile(rb"(?:\r\n)?--([ !#-\[\]-~]{0,127}[!#-\[\]-~])\r\n")


class MultipartForm:
    def __init__(self, body: bytes | bytearray) -> None:
        """Index the parts of `body`, or raise `RequestError`."""
        if not (first_delimiter := _FIRST_DELIMITER_PATTERN.match(body)):
            raise RequestError("the body must be multipart/form-data, with the audio in `file`")
        self._body, self._boundary = body, bytes(first_delimiter[1])
        self._delimiter = b"\r\n--" + self._boundary
        self._parts: list[tuple[str, slice]] = []
        start = first_delimiter.end()
        while True:
            if (end := body.find(self._delimiter, start)) < 0:
                raise RequestError("the multipart body ends before its closing boundary")
            self._parts.append(self._read_part(start, end))
            start = end + len(self._delimiter) + len(b"\r\n")
            if body[start - 2 : start] == b"--":
                self.closing_delimiter_offset = end
                return
            if len(self._parts) == MAX_PARTS:
                raise RequestError(f"the multipart body has more than {MAX_PARTS} parts")

    @property
    def content_type(self) -> str:
        return f'multipart/form-data; boundary="{self._boundary.decode()}"'

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self._parts}

    def get_file(self, name: str) -> memoryview | None:
        return next(reversed(list(self._iter_contents(name))), None)

    def get_texts(self, name: str) -> list[str]:
        return [_decode_field(name, content) for content in self._iter_contents(name)]

    def get_text(self, name: str) -> str | None:
        """Return the field's last value, as Starlette does. An empty field counts as absent."""
        return next(reversed(self.get_texts(name)), None) or None

    def encode_trailer(self, fields: dict[str, str]) -> bytes:
        """Return `fields` as parts and a closing delimiter, to replace the body's own."""
        if any(self._delimiter in b"\r\n" + value.encode() for value in fields.values()):
            raise RequestError("a field contains the multipart boundary; choose another boundary")
        parts = (
            b'%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b'
            % (self._delimiter, name.encode(), value.encode())
            for name, value in fields.items()
        )
        return b"%b%b--\r\n" % (b"".join(parts), self._delimiter)

    def _iter_contents(self, name: str) -> Iterator[memoryview]:
        return (memoryview(self._body)[span] for key, span in self._parts if key == name)

    def _read_part(self, start: int, end: int) -> tuple[str, slice]:
        headers_end = self._body.find(b"\r\n\r\n", start, min(end + 2, start + _MAX_HEADER_BYTES))
        if headers_end < 0:
            raise RequestError(
                f"a part of the multipart body has no headers, or over {_MAX_HEADER_BYTES} bytes "
                "of them"
            )
        headers = BytesHeaderParser().parsebytes(bytes(self._body[start:headers_end]))
        try:
            name = headers.get_param("name", header="content-disposition")
        except TypeError:  # Python 3.12's parser, for both `name*` and `name*0` (RFC 2231)
            name = None
        if not isinstance(name, str):
            raise RequestError("a part of the multipart body has no name in Content-Disposition")
        return name, slice(headers_end + 4, end)


def _decode_field(name: str, content: memoryview) -> str:
    if len(content) > MAX_FIELD_BYTES:
        raise RequestError(f"{name} is larger than {MAX_FIELD_BYTES >> 10} KiB", param=name)
    try:
        return str(content, "utf-8")
    except UnicodeError:
        raise RequestError(f"{name} is not UTF-8", param=name) from None
