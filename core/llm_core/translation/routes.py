"""The translated routes, and the route that serves each one."""

from collections.abc import Callable
from typing import NamedTuple

from llm_core.errors import RequestError
from llm_core.openai import protocol
from llm_core.openai.parsing import validate_json_token_count
from llm_core.translation import errors, messages_request, responses_request
from llm_core.translation.chat_request import JsonObject
from llm_core.translation.writer import ResponseWriter


class TranslatedRoute(NamedTuple):
    target_path: str
    translate: Callable[[bytes], tuple[bytes, ResponseWriter | None]]
    build_error_body: Callable[[RequestError], JsonObject]

    def translate_request(self, data: bytes) -> tuple[bytes, ResponseWriter | None]:
        """Return the body for `target_path`, and a writer if that route generates text."""
        validate_json_token_count(data)
        try:
            return self.translate(data)
        except RecursionError:  # the translation nests values deeper than the request did
            raise RequestError("the body is nested too deeply") from None


TRANSLATED_ROUTES = {
    protocol.RESPONSES_PATH: TranslatedRoute(
        protocol.CHAT_PATH,
        responses_request.translate_responses_request,
        errors.build_responses_error_body,
    ),
    protocol.MESSAGES_PATH: TranslatedRoute(
        protocol.CHAT_PATH,
        messages_request.translate_messages_request,
        errors.build_messages_error_body,
    ),
    protocol.COUNT_TOKENS_PATH: TranslatedRoute(
        protocol.TOKENIZE_PATH,
        messages_request.translate_count_tokens_request,
        errors.build_messages_error_body,
    ),
}


def build_token_count_response(token_count: int) -> JsonObject:
    return {"input_tokens": token_count}
