"""The `/tokenize` and `/detokenize` endpoints."""

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_runtime.api import unsupported_fields
from llm_runtime.api.chat_rendering import render_chat
from llm_runtime.api.protocol import DetokenizeRequest, JsonObject, TokenizeRequest
from llm_runtime.api.request_handler import ResponseGenerator
from llm_runtime.model.served_model import ServedModel

_MAX_DETOKENIZED_CONTEXTS = 32  # /tokenize can return this many tokens


def prepare_tokenization(model: ServedModel, data: bytes, _cache_scope: str) -> ResponseGenerator:
    body = unsupported_fields.TOKENIZE.parse_body(data, TokenizeRequest)
    model.resolve_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("set exactly one of prompt and messages", param="prompt")
    if body.prompt is None:
        prompt = render_chat(model, body).prompt
        text, tokens = prompt.text, prompt.token_ids
    else:
        text = body.prompt
        tokens = model.encode_prompt(text, "prompt", body.add_special_tokens)
    context_length = model.engine_info.context_length
    return _generate_response(
        {"count": len(tokens), "max_model_len": context_length, "tokens": tokens, "prompt": text}
    )


def prepare_detokenization(model: ServedModel, data: bytes, _cache_scope: str) -> ResponseGenerator:
    body = parse_json(data, DetokenizeRequest)
    model.resolve_name(body.model)
    if len(body.tokens) > (limit := model.engine_info.context_length * _MAX_DETOKENIZED_CONTEXTS):
        message = f"tokens has {len(body.tokens)} items; the limit is {limit}"
        raise RequestError(message, param="tokens")
    model.validate_token_ids(body.tokens, "tokens")
    return _generate_response({"prompt": model.prompt_builder.tokenizer.decode(body.tokens)})


async def _generate_response(result: JsonObject) -> ResponseGenerator:
    yield result
