"""The ASGI application: routes, probes and authentication."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from llm_core.contracts import container, model_pool, prefix_query
from llm_core.contracts.cache_scope import VARY_HEADER
from llm_core.contracts.stream_resume import FINGERPRINT_HEADER
from llm_core.errors import RequestError, UnauthorizedError
from llm_core.http import asgi
from llm_core.http.server import add_public_port
from llm_core.http.translated_routes import adapt_translated_routes
from llm_core.openai import protocol
from llm_core.telemetry.record import get_request_record
from llm_core.translation.routes import TRANSLATED_ROUTES
from llm_runtime.api import chat, completions, embeddings, rerank, tokenize
from llm_runtime.api.model_selection import get_descriptor
from llm_runtime.api.playground import add_playground
from llm_runtime.api.protocol import JsonObject
from llm_runtime.api.request_handler import (
    PrepareFunction,
    RequestHandler,
    RequestPreprocessor,
    ResponseGenerator,
    compute_cache_scope,
    get_cache_vary_headers,
)
from llm_runtime.api.router_access import require_router_token
from llm_runtime.api.translated import prepare_translated_request
from llm_runtime.model.provider import ModelProvider, ModelSelector, ModelSummary
from llm_runtime.model.served_model import ServedModel
from llm_runtime.repository.manager import RepositoryManager


def _prepare_transcription(model: ServedModel, data: bytes, cache_scope: str) -> ResponseGenerator:
    model.require_task("transcribe")
    from llm_runtime.api import transcriptions  # other models' servers never load FFmpeg

    return transcriptions.prepare_transcription(model, data, cache_scope)


_POST_HANDLERS: dict[str, PrepareFunction] = {
    protocol.CHAT_PATH: chat.prepare_chat_completion,
    **{
        path: partial(prepare_translated_request, route)
        for path, route in TRANSLATED_ROUTES.items()
    },
    protocol.COMPLETIONS_PATH: completions.prepare_completion,
    protocol.EMBEDDINGS_PATH: embeddings.prepare_embeddings,
    protocol.TOKENIZE_PATH: tokenize.prepare_tokenization,
    protocol.DETOKENIZE_PATH: tokenize.prepare_detokenization,
    **dict.fromkeys(protocol.RERANK_PATHS, rerank.prepare_rerank),
    **dict.fromkeys(protocol.SCORE_PATHS, rerank.prepare_score),
    protocol.TRANSCRIPTIONS_PATH: _prepare_transcription,
}
_UNAUTHENTICATED_PATHS = {container.LIVENESS_PATH, container.READINESS_PATH, "/metrics"}


def create_app(manager: ModelProvider) -> ASGIApp:
    app = FastAPI(
        openapi_url=None,
        exception_handlers={
            RequestError: _handle_request_error,
            HTTPException: _handle_unknown_route,
        },
    )
    preprocessor, prefix_cache = RequestPreprocessor(), prefix_query.SeenPrefixCache()
    for path, prepare in _POST_HANDLERS.items():
        _add_post_route(
            app, path, partial(RequestHandler, manager, preprocessor, prefix_cache, prepare)
        )

    @app.get(prefix_query.PATH)
    async def get_prefix_match(request: Request) -> Response:
        manager.require_ready()
        cache_scope = compute_cache_scope(manager, request.scope)
        matched_block_count = prefix_cache.count_matching_blocks(
            request.headers.get(prefix_query.HEADER, ""), cache_scope
        )
        load = manager.count_waiting_requests() + manager.count_running_sequences()
        return _build_json_response(prefix_query.PrefixMatchResponse(matched_block_count, load))

    _add_model_routes(app, manager)
    if isinstance(manager, RepositoryManager):
        _add_pool_routes(app, manager)

    @app.get(container.LIVENESS_PATH)
    async def get_liveness() -> Response:
        return _build_json_response({"status": manager.stage}, 503 if manager.failure else 200)

    @app.get(container.READINESS_PATH)
    async def get_readiness() -> Response:
        if not manager.is_ready:
            return _build_json_response({"status": manager.stage}, 503)
        return _build_json_response(
            {"status": manager.stage}, 200, _build_readiness_headers(manager)
        )

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(
            generate_latest(manager.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    authenticated_app = _add_authentication(app, manager) if manager.keys.is_required else app
    playground_app = add_playground(authenticated_app, manager)
    if token_file := manager.settings.router_token_file:
        # Only a pool's routers check keys, and its list would show the directories of its storage.
        is_pool = bool(manager.settings.model_repository)
        exempt_paths = {*_UNAUTHENTICATED_PATHS, *(() if is_pool else ("/v1/models",))}
        playground_app = require_router_token(
            playground_app, Path(token_file), exempt_paths, has_direct_clients=not is_pool
        )
    root_app, port = adapt_translated_routes(playground_app), manager.settings.public_port
    return add_public_port(root_app, port) if port else root_app


def _build_readiness_headers(manager: ModelProvider) -> dict[str, str]:
    headers = {VARY_HEADER: ",".join(get_cache_vary_headers(manager))}
    if fingerprint := manager.resume_fingerprint:
        headers[FINGERPRINT_HEADER] = fingerprint
    if manager.is_paused:
        headers[container.PAUSED_HEADER] = "1"
    return headers


def _add_post_route(app: FastAPI, path: str, create_response: Callable[[], RequestHandler]) -> None:
    @app.post(path)
    async def handle_post() -> Response:
        return create_response()


def _add_model_routes(app: FastAPI, manager: ModelProvider) -> None:
    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        models = await manager.list_models(get_descriptor(manager.settings, request.scope))
        return _build_json_response(
            {"object": "list", "data": list(map(_build_model_card, models))}
        )

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        selector = ModelSelector(get_descriptor(manager.settings, request.scope), name)
        return _build_json_response(_build_model_card(await manager.describe_model(selector)))


def _add_pool_routes(app: FastAPI, manager: RepositoryManager) -> None:
    @app.get(model_pool.STATUS_PATH)
    async def get_pool_status() -> Response:
        return _build_json_response(manager.get_pool_status())

    @app.post(model_pool.LOAD_PATH)
    async def load_model(request: Request) -> Response:
        if not (descriptor := get_descriptor(manager.settings, request.scope)):
            raise RequestError(f"the header {model_pool.DESCRIPTOR_HEADER} is required")
        with manager.admit_request():
            return _build_json_response(await manager.load_model(descriptor))


def _add_authentication(app: ASGIApp, manager: ModelProvider) -> ASGIApp:
    """Wrap `app` in an API key check, which every path needs unless it is explicitly exempt."""

    async def authenticate_request(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _UNAUTHENTICATED_PATHS:
                authorization = dict(scope["headers"]).get(b"authorization", b"")
                get_request_record().key_name = manager.keys.authenticate(authorization)
        except UnauthorizedError as error:
            path = scope["path"] if scope["path"] in _POST_HANDLERS else "other"
            manager.metrics.requests.labels(path, error.status).inc()
            await asgi.send_error(send, error)
        else:
            await app(scope, receive, send)

    return authenticate_request


def _build_model_card(model: ModelSummary) -> JsonObject:
    card = protocol.build_model_card(model.name, model.created)
    if info := model.engine_info:
        card |= {"max_model_len": info.context_length, "task": info.task}
    status = {"state": model.state, "error": model.error}
    return card | {key: value for key, value in status.items() if value}


def _build_json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(protocol.encode_json(content), status, headers, media_type="application/json")


async def _handle_request_error(_: Request, error: RequestError) -> Response:
    return _build_json_response(
        protocol.build_error_body(error), error.status, protocol.build_error_headers(error)
    )


async def _handle_unknown_route(request: Request, error: HTTPException) -> Response:
    route_error = protocol.build_route_not_found_error(request.method, request.scope["path"])
    return _build_json_response(
        protocol.build_error_body(route_error), error.status_code, error.headers
    )
