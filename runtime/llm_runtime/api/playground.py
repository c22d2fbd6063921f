"""Serves the playground for this runtime's model and its adapters."""

from llm_core.contracts.model_pool import ModelState
from llm_core.http.asgi import AsgiApp, Scope
from llm_playground.app import PlaygroundApp
from llm_playground.chat import PLAYGROUND_CHAT_PATH, ChatHandler
from llm_playground.moderation import Moderator
from llm_playground.protocol import PLAYGROUND_MODELS_PATH, PlaygroundModel, PlaygroundModelList
from llm_runtime.api.model_selection import get_descriptor
from llm_runtime.model.provider import ModelProvider, ModelSummary
from llm_runtime.prompts import get_model_info


def add_playground(api: AsgiApp, manager: ModelProvider) -> AsgiApp:
    def authenticate(scope: Scope) -> None:
        if manager.keys.is_required:
            manager.keys.authenticate(dict(scope["headers"]).get(b"authorization", b""))

    async def list_models(scope: Scope, _: bytearray) -> PlaygroundModelList:
        models = await manager.list_models(get_descriptor(manager.settings, scope))
        return PlaygroundModelList(list(map(_build_playground_model, models)))

    chat = ChatHandler(api, Moderator.from_settings(manager.settings))
    return PlaygroundApp(
        api,
        authenticate,
        {("GET", PLAYGROUND_MODELS_PATH): list_models, ("POST", PLAYGROUND_CHAT_PATH): chat},
    )


def _build_playground_model(model: ModelSummary) -> PlaygroundModel:
    name, info, defaults = model.name, get_model_info(model.name), model.sampling_defaults
    return PlaygroundModel(
        name,
        title="" if info.simple_name == name else info.simple_name,
        description=info.description,
        link=info.link,
        supports_images=model.engine_info.supports_images if model.engine_info else None,
        is_down=model.state is ModelState.FAILED,
        is_loaded=model.state is ModelState.LOADED if model.state else None,
        task=model.engine_info.task if model.engine_info else "generate",
        temperature=defaults.temperature,
        top_p=defaults.top_p,
    )
