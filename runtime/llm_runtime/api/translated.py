"""The `/v1/responses`, `/v1/messages` and `/v1/messages/count_tokens` endpoints."""

from contextlib import aclosing

from llm_core.translation.routes import TranslatedRoute, build_token_count_response
from llm_runtime.api import chat, tokenize
from llm_runtime.api.request_handler import ResponseGenerator
from llm_runtime.model.served_model import ServedModel


def prepare_translated_request(
    route: TranslatedRoute, model: ServedModel, data: bytes, cache_scope: str
) -> ResponseGenerator:
    body, writer = route.translate_request(data)
    if writer:
        return chat.prepare_chat_completion(model, body, cache_scope, writer)
    return _count_tokens(tokenize.prepare_tokenization(model, body, cache_scope))


async def _count_tokens(tokenization: ResponseGenerator) -> ResponseGenerator:
    async with aclosing(tokenization):
        result = await anext(tokenization)
    assert isinstance(result, dict)
    yield build_token_count_response(result["count"])
