"""Scores (query, document) pairs with a cross-encoder: encoding, truncation and activation."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from llm_core.contracts.cache_scope import combine_scopes
from llm_core.errors import RequestError
from llm_runtime.api.pooling import get_text_token_limit, run_pooling_requests
from llm_runtime.api.protocol import CacheSalt, TruncationLimit
from llm_runtime.engines.interface import EngineRequest, PoolingOptions
from llm_runtime.model.served_model import ServedModel
from llm_runtime.prompts.text_pairs import (
    EncodedPair,
    TruncationSide,
    truncate_longest_first,
)

# Each pair repeats the query, so the body's size does not bound the token count.
MAX_TOKENS_PER_REQUEST = 2**22

TextTokenLimit = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # 0 means no limit


class ScoringRequest(Struct, kw_only=True):
    model: str | None = None
    max_tokens_per_query: TextTokenLimit | None = None
    max_tokens_per_doc: TextTokenLimit | None = None
    truncate_prompt_tokens: TruncationLimit | None = None
    truncation_side: TruncationSide | None = None
    use_activation: bool | None = None
    cache_salt: CacheSalt | None = None


class ScoringJob:
    """The pairs of one request. Construction validates and tokenizes them."""

    def __init__(
        self,
        model: ServedModel,
        body: ScoringRequest,
        pairs: Sequence[tuple[str, str]],
        cache_scope: str,
    ) -> None:
        self._model, self._body = model, body
        self.model_name, adapter = model.resolve_name(body.model)
        self.token_count = 0
        self._requests: list[EngineRequest] = []
        salt = combine_scopes(cache_scope, body.cache_salt)
        encode_query = cache(
            partial(self._encode_text, max_tokens=body.max_tokens_per_query, param="query")
        )
        for query, document in pairs:
            token_ids, second_segment_start = self._join_pair(
                encode_query(query),
                self._encode_text(document, body.max_tokens_per_doc, "documents"),
            )
            model.validate_prompt(token_ids, "documents")
            self.token_count += len(token_ids)
            if self.token_count > MAX_TOKENS_PER_REQUEST:
                raise RequestError(
                    f"the pairs have more than {MAX_TOKENS_PER_REQUEST} tokens in total; "
                    "send fewer documents in each request",
                    param="documents",
                )
            pooling = PoolingOptions(second_segment_start=second_segment_start)
            self._requests.append(
                EngineRequest(token_ids, pooling=pooling, adapter=adapter, cache_salt=salt)
            )

    async def compute_scores(self) -> list[float]:
        outputs = await run_pooling_requests(self._model, self._requests)
        logits = [logit for (logit,) in struct.iter_unpack("<f", b"".join(outputs))]
        if self._body.use_activation is False:
            return logits
        return list(map(get_activation(self._model.prompt_builder.files.config), logits))

    def _encode_text(self, text: str, max_tokens: int | None, param: str) -> list[int]:
        model, body = self._model, self._body
        if max_tokens:
            text = model.clip_text(text, "right")
        elif body.truncate_prompt_tokens is not None:
            text = model.clip_text(text, body.truncation_side)
        model.validate_text_length(len(text), param)
        return model.prompt_builder.encode_plain_text(text)[: max_tokens or None]

    def _join_pair(self, query: list[int], document: list[int]) -> EncodedPair:
        body, template = self._body, self._model.prompt_builder.pair_template
        if (limit := body.truncate_prompt_tokens) is not None:
            max_length = get_text_token_limit(self._model, limit, template.special_token_count)
            query, document = truncate_longest_first(
                query, document, max_length, body.truncation_side
            )
        return template.join(query, document)


def get_activation(config: Mapping[str, Any]) -> Callable[[float], float]:
    """Return the function from a logit to a score that `config.json` names, as vLLM does."""
    name = (config.get("sentence_transformers") or {}).get("activation_fn") or config.get(
        "sbert_ce_default_activation_function", ""
    )
    if config.get("problem_type") == "regression" or str(name).endswith(".Identity"):
        return float
    return math.tanh if str(name).endswith(".Tanh") else _compute_sigmoid


def _compute_sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # neither term can overflow
