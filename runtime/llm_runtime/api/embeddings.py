"""The `/v1/embeddings` endpoint."""

import base64
from array import array

from llm_core.contracts.cache_scope import combine_scopes
from llm_core.errors import RequestError
from llm_runtime.api import unsupported_fields
from llm_runtime.api.pooling import get_text_token_limit, run_pooling_requests
from llm_runtime.api.protocol import EmbeddingRequest
from llm_runtime.api.request_handler import ResponseGenerator
from llm_runtime.api.validation import split_prompts
from llm_runtime.engines.interface import EngineRequest, PoolingOptions
from llm_runtime.model.served_model import ServedModel
from llm_runtime.prompts.text_pairs import truncate


def prepare_embeddings(model: ServedModel, data: bytes, cache_scope: str) -> ResponseGenerator:
    body = unsupported_fields.EMBEDDINGS.parse_body(data, EmbeddingRequest)
    model.require_task("embed")
    name, adapter = model.resolve_name(body.model)
    inputs = [_encode_input(model, body, item) for item in split_prompts(body.input, "input")]
    pooling, salt = PoolingOptions(body.dimensions), combine_scopes(cache_scope, body.cache_salt)
    requests = [
        EngineRequest(ids, pooling=pooling, adapter=adapter, cache_salt=salt) for ids in inputs
    ]
    return _generate_response(model, name, requests, as_base64=body.encoding_format == "base64")


def _encode_input(model: ServedModel, body: EmbeddingRequest, item: str | list[int]) -> list[int]:
    if isinstance(item, str) and body.truncate_prompt_tokens is not None:
        item = model.clip_text(item, body.truncation_side)
    token_ids = model.encode_prompt(item, "input", body.add_special_tokens)
    prefix, suffix = model.prompt_builder.prefix_token_ids, model.prompt_builder.suffix_token_ids
    if body.add_special_tokens is False:
        prefix, suffix = [], []
    elif not isinstance(item, str) and not _has_special_tokens(token_ids, prefix, suffix):
        # Another tokenizer's ids can all be in range, and would give a meaningless vector.
        raise RequestError(
            f"input has token ids that may not be from {model.files.name}'s tokenizer; send text. "
            "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
            'To embed ids of the model\'s own tokenizer, add "add_special_tokens": false',
            param="input",
        )
    if (limit := body.truncate_prompt_tokens) is not None:
        text_length = get_text_token_limit(model, limit, len(prefix) + len(suffix))
        text_token_ids = token_ids[len(prefix) : len(token_ids) - len(suffix)]
        token_ids = prefix + truncate(text_token_ids, text_length, body.truncation_side) + suffix
    model.validate_prompt(token_ids, "input")
    return token_ids


def _has_special_tokens(token_ids: list[int], prefix: list[int], suffix: list[int]) -> bool:
    """Return whether `token_ids` has both the tokenizer's special prefix and its suffix.

    A prefix alone is no evidence: a typical BOS id is a quotation mark in tiktoken.
    """
    has_suffix = bool(suffix) and token_ids[-len(suffix) :] == suffix
    return has_suffix and token_ids[: len(prefix)] == prefix


async def _generate_response(
    model: ServedModel, name: str, requests: list[EngineRequest], *, as_base64: bool
) -> ResponseGenerator:
    vectors = await run_pooling_requests(model, requests)
    encode_vector = _encode_base64 if as_base64 else _decode_floats
    token_count = sum(len(request.token_ids) for request in requests)
    yield {
        "object": "list",
        "model": name,
        "data": [
            {"object": "embedding", "index": index, "embedding": encode_vector(vector)}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": token_count, "total_tokens": token_count},
    }


def _encode_base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()


def _decode_floats(vector: bytes) -> list[float]:
    return array("f", vector).tolist()
