"""A transcription request, whose body is a multipart form and not JSON."""

from collections.abc import Mapping
from typing import Any

from llm_core.http.asgi import Scope
from llm_core.openai.multipart import MultipartForm
from llm_core.openai.protocol import AUDIO_TOKENS_PER_SECOND
from llm_gateway.proxy.request import InferenceRequest, RoutingFields

_AUDIO_BYTES_PER_SECOND = 32_000  # of 16 kHz WAV, or of MP3 at 256 kbit/s


class MultipartRequest(InferenceRequest):
    def __init__(self, scope: Scope, headers: dict[str, str], body: bytearray) -> None:
        self._form = MultipartForm(body)
        super().__init__(scope, headers | {"content-type": self._form.content_type}, body)

    @property
    def estimated_prompt_tokens(self) -> int:
        return self.size_bytes * AUDIO_TOKENS_PER_SECOND // _AUDIO_BYTES_PER_SECOND

    def _read_fields(self, body: bytearray) -> RoutingFields:
        return RoutingFields(model=self._form.get_text("model"))

    def _append_fields(self, overrides: Mapping[str, Any]) -> tuple[memoryview, bytes]:
        trailer = self._form.encode_trailer(
            {name: value or "" for name, value in overrides.items()}
        )
        return memoryview(self.body)[: self._form.closing_delimiter_offset], trailer
