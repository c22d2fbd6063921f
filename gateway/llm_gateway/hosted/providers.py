"""The table of providers, by `api_type`."""

import inspect
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from llm_core.errors import SettingError
from llm_core.openai.protocol import THINKING_BUDGET_HINT
from llm_gateway.hosted.apis import openai_compatible, yandex
from llm_gateway.hosted.call import Call
from llm_gateway.hosted.credentials import ApiKeyCredentials, GoogleTokenCredentials
from llm_gateway.hosted.deltas import ProviderOutput

type ChatGenerator = Callable[[Call], AsyncGenerator[ProviderOutput, None]]


@dataclass(frozen=True)
class Provider:
    chat: ChatGenerator | str  # a "module:function" string is imported on first use
    api_base: str = ""
    env_vars: Mapping[str, str] = field(default_factory=dict)  # variable names, by entry key
    fields: Collection[str] | None = None  # supported request fields; None forwards all
    required_keys: Collection[str] = ()  # keys that an entry must set
    credentials_type: type[ApiKeyCredentials] = ApiKeyCredentials
    domains: Collection[str] = ()  # trusted besides `api_base`, subdomains included


_SAMPLING_FIELDS = {"max_tokens", "temperature", "top_p", "stop"}
_PENALTY_FIELDS = {"presence_penalty", "frequency_penalty"}
_TOOL_FIELDS = {"tools", "tool_choice"}
_REASONING_AND_FORMAT_FIELDS = {"reasoning_effort", "response_format"}
_GOOGLE_CLOUD_ENV_VARS = {"project_id": "GCP_PROJECT_ID", "location": "GCP_LOCATION"}
_GOOGLE_DOMAINS = ["googleapis.com"]

_OPENAI = Provider(
    openai_compatible.call_openai,
    openai_compatible.OPENAI_BASE_URL,
    {"api_key": "OPENAI_API_KEY"},
    domains=[openai_compatible.OPENAI_DOMAIN],
)
_ANTHROPIC = Provider(
    "llm_gateway.hosted.apis.claude:call_anthropic",
    "https://api.anthropic.com",
    {"api_key": "ANTHROPIC_API_KEY", "api_base": "ANTHROPIC_BASE_URL"},
    {
        *_SAMPLING_FIELDS,
        *_TOOL_FIELDS,
        *_REASONING_AND_FORMAT_FIELDS,
        "top_k",
        "parallel_tool_calls",
        "thinking",
        THINKING_BUDGET_HINT,
        "continue_final_message",  # Claude always continues a final assistant message
    },
)
_GEMINI = Provider(
    openai_compatible.call_gemini,
    "https://generativelanguage.googleapis.com",
    {"api_key": "GEMINI_API_KEY"},
    {*_SAMPLING_FIELDS, *_TOOL_FIELDS, *_REASONING_AND_FORMAT_FIELDS, "n"},
)

PROVIDERS = {
    "openai": _OPENAI,
    "openai_no_stream": replace(
        _OPENAI, chat=partial(openai_compatible.call_openai, can_stream=False)
    ),
    "openai_o1": replace(
        _OPENAI,
        chat=openai_compatible.call_openai_o1,
        fields={
            *_TOOL_FIELDS,
            *_REASONING_AND_FORMAT_FIELDS,
            "max_tokens",
            "n",
            "seed",
            "store",
            "metadata",
            "user",
        },
    ),
    "anthropic": _ANTHROPIC,
    "anthropic_message": _ANTHROPIC,
    "anthropic_message_vertex": Provider(
        "llm_gateway.hosted.apis.claude:call_anthropic_vertex",
        env_vars=_GOOGLE_CLOUD_ENV_VARS,
        fields=_ANTHROPIC.fields,
        required_keys=_GOOGLE_CLOUD_ENV_VARS.keys(),
        credentials_type=GoogleTokenCredentials,
        domains=_GOOGLE_DOMAINS,
    ),
    "gemini": _GEMINI,
    "gemini_no_stream": replace(
        _GEMINI, chat=partial(openai_compatible.call_gemini, can_stream=False)
    ),
    "vertex": Provider(
        openai_compatible.call_vertex,
        env_vars=_GOOGLE_CLOUD_ENV_VARS,
        fields={
            *_SAMPLING_FIELDS,
            *_PENALTY_FIELDS,
            *_TOOL_FIELDS,
            *_REASONING_AND_FORMAT_FIELDS,
            "n",
            "seed",
        },
        required_keys={"project_id"},
        credentials_type=GoogleTokenCredentials,
        domains=_GOOGLE_DOMAINS,
    ),
    "mistral": Provider(
        openai_compatible.call_mistral,
        "https://api.mistral.ai",
        {"api_key": "MISTRAL_API_KEY"},
        {
            *_SAMPLING_FIELDS,
            *_PENALTY_FIELDS,
            *_TOOL_FIELDS,
            *_REASONING_AND_FORMAT_FIELDS,
            "n",
            "seed",
            "parallel_tool_calls",
        }
        | {"prediction", "safe_prompt", "prompt_mode", "prompt_cache_key", "metadata"},
    ),
    "nvidia": Provider(
        openai_compatible.call_nvidia,
        "https://integrate.api.nvidia.com",
        {"api_key": "NVIDIA_API_KEY"},
        domains=["api.nvidia.com", "api.nvcf.nvidia.com"],
    ),
    "cohere": Provider(
        openai_compatible.call_cohere,
        "https://api.cohere.ai",
        {"api_key": "CO_API_KEY"},
        {*_SAMPLING_FIELDS, *_PENALTY_FIELDS, *_REASONING_AND_FORMAT_FIELDS, "tools", "seed"},
        domains=["api.cohere.com"],
    ),
    "reka": Provider(
        openai_compatible.call_reka,
        "https://api.reka.ai",
        {"api_key": "REKA_API_KEY"},
        {*_SAMPLING_FIELDS, *_PENALTY_FIELDS, *_TOOL_FIELDS, "seed", "top_k"},
    ),
    "yandexgpt": Provider(
        yandex.call_yandex,
        "https://llm.api.cloud.yandex.net",
        {"api_key": "YANDEXGPT_API_KEY"},
        {"max_tokens", "temperature"},
        required_keys={"folder_id"},
    ),
}


def register_provider(
    api_type: str,
    *,
    fields: Collection[str],
    api_base: str = "",
    key_variable: str = "",
    required: Collection[str] = (),
) -> Callable[[ChatGenerator], ChatGenerator]:
    """Return a decorator that registers an async generator as the provider for `api_type`.

    A request with a field outside `fields` is rejected before the generator is called.
    """

    def register(chat: ChatGenerator) -> ChatGenerator:
        if api_type in PROVIDERS:
            raise SettingError(f"api_type {api_type} is already registered; choose another name")
        if not inspect.isasyncgenfunction(chat):
            raise SettingError(f"the provider {api_type} must be an async generator")
        variables = {"api_key": key_variable} if key_variable else {}
        PROVIDERS[api_type] = Provider(chat, api_base, variables, fields, required)
        return chat

    return register
