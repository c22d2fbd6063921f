"""Reads which model a request is for, from a router's descriptor or from the body."""

from pathlib import Path

from msgspec import Struct
from starlette.datastructures import Headers

from llm_core.contracts.model_pool import DESCRIPTOR_HEADER
from llm_core.http.asgi import Scope
from llm_core.openai import protocol
from llm_core.openai.multipart import MultipartForm
from llm_core.openai.parsing import parse_json
from llm_core.settings import Settings
from llm_runtime.api.router_access import DirectRequestError, has_router_token
from llm_runtime.model.provider import ModelSelector


class _ModelField(Struct):
    model: str | None = None


def get_descriptor(settings: Settings, scope: Scope) -> str | None:
    """Return the descriptor header. It names files and settings, so only a router may send it."""
    if not settings.model_repository:
        return None
    descriptor, token_file = Headers(scope=scope).get(DESCRIPTOR_HEADER), settings.router_token_file
    if descriptor and not (token_file and has_router_token(scope, Path(token_file))):
        raise DirectRequestError(f"only a pool's routers may send {DESCRIPTOR_HEADER}")
    return descriptor or None


def select_model(settings: Settings, scope: Scope, body: bytearray) -> ModelSelector:
    if (descriptor := get_descriptor(settings, scope)) or not settings.model_repository:
        return ModelSelector(descriptor)
    if scope["path"] == protocol.TRANSCRIPTIONS_PATH:
        return ModelSelector(name=MultipartForm(body).get_text("model"))
    return ModelSelector(name=parse_json(body, _ModelField).model)
