"""The rerank and score endpoints, in the forms of Cohere, Jina and vLLM."""

import time
import uuid
from typing import Annotated

from msgspec import Meta, Struct

from llm_core.errors import RequestError
from llm_core.openai import protocol
from llm_runtime.api import unsupported_fields
from llm_runtime.api.pair_scoring import ScoringJob, ScoringRequest
from llm_runtime.api.protocol import MAX_SEQUENCES, JsonObject
from llm_runtime.api.request_handler import ResponseGenerator
from llm_runtime.model.served_model import ServedModel


class TextDocument(Struct):
    text: str


Texts = str | Annotated[list[str | TextDocument], Meta(max_length=MAX_SEQUENCES)]


class RerankRequest(ScoringRequest, kw_only=True):
    query: str | TextDocument
    documents: Texts
    top_n: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    return_documents: bool | None = None


class ScoreRequest(ScoringRequest, kw_only=True):
    """vLLM has had several names for each side of the pairs, and accepts them all."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None


def prepare_rerank(model: ServedModel, data: bytes, cache_scope: str) -> ResponseGenerator:
    model.require_task("rerank")
    body = unsupported_fields.SCORING.parse_body(data, RerankRequest)
    if body.truncate_prompt_tokens is None:
        body.truncate_prompt_tokens = -1  # Cohere's and Jina's clients expect truncation
    documents = _list_texts(body.documents)
    pairs = [(_get_text(body.query), document) for document in documents]
    return _generate_ranking(ScoringJob(model, body, pairs, cache_scope), body, documents)


def prepare_score(model: ServedModel, data: bytes, cache_scope: str) -> ResponseGenerator:
    model.require_task("rerank")
    body = unsupported_fields.SCORING.parse_body(data, ScoreRequest)
    queries = _read_side(body, "queries", "text_1", "data_1")
    documents = _read_side(body, "documents", "items", "text_2", "data_2")
    if len(queries) == 1:
        queries *= len(documents)
    if len(queries) != len(documents):
        raise RequestError(
            f"there are {len(queries)} queries and {len(documents)} documents; "
            "send one query, or one for each document",
            param="queries",
        )
    pairs = list(zip(queries, documents, strict=True))
    return _generate_scores(ScoringJob(model, body, pairs, cache_scope))


def _read_side(body: ScoreRequest, *aliases: str) -> list[str]:
    values = [value for name in aliases if (value := getattr(body, name)) is not None]
    if len(values) != 1:
        raise RequestError(f"set exactly one of {', '.join(aliases)}", param=aliases[0])
    return _list_texts(values[0])


def _list_texts(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else [_get_text(item) for item in texts]


def _get_text(item: str | TextDocument) -> str:
    return item if isinstance(item, str) else item.text


async def _generate_ranking(
    job: ScoringJob, body: RerankRequest, documents: list[str]
) -> ResponseGenerator:
    scores = await job.compute_scores()
    ranking = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    results: list[JsonObject] = [
        {"index": index, "relevance_score": scores[index]}
        for index in ranking[: body.top_n or None]
    ]
    if body.return_documents is not False:
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
    yield {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": job.model_name,
        "results": results,
        "usage": {"prompt_tokens": job.token_count, "total_tokens": job.token_count},
    }


async def _generate_scores(job: ScoringJob) -> ResponseGenerator:
    scores = await job.compute_scores()
    response_id = f"score-{uuid.uuid4().hex}"
    envelope = protocol.build_response_envelope(
        response_id, "list", int(time.time()), job.model_name
    )
    yield envelope | {
        "data": [
            {"index": index, "object": "score", "score": score}
            for index, score in enumerate(scores)
        ],
        "usage": protocol.build_usage(job.token_count, 0, None),
    }
