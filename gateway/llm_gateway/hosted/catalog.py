"""Loads hosted models from `api_endpoints.json`, and reloads them when the file changes."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from llm_core.errors import ModelError, SettingError, escape_unprintable, format_suggestion
from llm_core.http.urls import is_http_url
from llm_core.model_files.file_io import read_json
from llm_core.plugins import load_plugins
from llm_gateway.hosted.apis.urls import is_in_domains, is_same_origin
from llm_gateway.hosted.call import HttpClientCache
from llm_gateway.hosted.credentials import ApiKeyCredentials
from llm_gateway.hosted.endpoint import EndpointConfig, parse_endpoint, validate_api_key
from llm_gateway.hosted.model import HostedModel
from llm_gateway.hosted.providers import PROVIDERS, Provider

log = logging.getLogger(__name__)

_ENTRY_POINT_GROUP = "llmservice.providers"
_RELOAD_INTERVAL_SECONDS = 1
_MAX_NAME_LENGTH = 256


class HostedModelCatalog:
    """The hosted models by name. A reload replaces `models`; in-flight calls are unaffected."""

    def __init__(self, path: Path | None, environ: Mapping[str, str]) -> None:
        self._path = path
        self._environ = environ
        self._http_clients = HttpClientCache()
        self._last_content: object = None
        self.models: Mapping[str, HostedModel] = {}
        if path:
            self._load_file(path)

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any], environ: Mapping[str, str]) -> Self:
        """Build a catalog from `entries` instead of a file."""
        catalog = cls(None, environ)
        catalog.models = catalog._build_models(entries)
        return catalog

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http_clients.close()

    async def watch_file(self, on_change: Callable[[], object]) -> None:
        """Poll the file until cancelled, and call `on_change` after each change to `models`."""
        while self._path:
            await asyncio.sleep(_RELOAD_INTERVAL_SECONDS)
            if await asyncio.to_thread(self.reload):
                on_change()

    def reload(self) -> bool:
        """Reload the file and return whether `models` changed.

        An invalid file is logged once, and the previous models are kept.
        """
        previous_models = self.models
        try:
            if self._path:
                self._load_file(self._path)
        except SettingError as error:
            log.error("%s; the hosted models stay as they were", error)
        if self.models is not previous_models:
            log.info("Reloaded %s: %d hosted models", self._path, len(self.models))
        return self.models is not previous_models

    def _load_file(self, path: Path) -> None:
        try:
            content: dict[str, Any] | str = read_json(path)
        except ModelError as error:
            content = str(error)
        if content == self._last_content:
            return
        self._last_content = content
        if isinstance(content, str):
            raise SettingError(content)
        try:
            self.models = self._build_models(content)
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from None

    def _build_models(self, entries: Mapping[str, Any]) -> dict[str, HostedModel]:
        load_plugins(_ENTRY_POINT_GROUP)
        models = {}
        for name, entry in entries.items():
            try:
                if provider := _find_provider(name, entry):
                    models[name] = self._build_model(name, entry, provider)
            except SettingError as error:
                raise SettingError(
                    f'entry "{escape_unprintable(name[:_MAX_NAME_LENGTH])}": {error}'
                ) from None
        return models

    def _build_model(self, name: str, entry: dict[str, Any], provider: Provider) -> HostedModel:
        defaults = {"api_base": provider.api_base} | {
            key: self._environ[variable]
            for key, variable in provider.env_vars.items()
            if key != "api_key" and self._environ.get(variable)
        }
        endpoint = parse_endpoint(name, entry, defaults)
        is_provider_origin = _is_provider_origin(endpoint.api_base, provider, defaults["api_base"])
        if not (endpoint.api_key or endpoint.api_key_file):
            key = self._read_key_variable(name, endpoint, provider, is_provider_origin)
            endpoint = msgspec.structs.replace(endpoint, api_key=key)
        _check_required_keys(endpoint, provider)
        # Google's default credentials come from the environment too.
        is_allowed = is_provider_origin or endpoint.api_key_file
        credentials = (
            provider.credentials_type(endpoint) if is_allowed else ApiKeyCredentials(endpoint)
        )
        return HostedModel(name, endpoint, provider, credentials, self._http_clients)

    def _read_key_variable(
        self, name: str, endpoint: EndpointConfig, provider: Provider, is_provider_origin: bool
    ) -> str:
        """Return the key in `api_key_env`, or in the provider's variable at its own address."""
        variable = endpoint.api_key_env or provider.env_vars.get("api_key", "")
        key = self._environ.get(variable, "").strip()
        if endpoint.api_key_env:
            if not key:
                raise SettingError("api_key_env names a variable that is unset or empty")
        elif key and not is_provider_origin:
            log.warning(
                "The hosted model %s gets no key: its api_base is not the provider's own. "
                'If it needs one, add "api_key_env": "%s" or api_key',
                name,
                variable,
            )
            return ""
        validate_api_key(key, "api_key_env" if endpoint.api_key_env else variable)
        return key


def _is_provider_origin(api_base: str, provider: Provider, default_api_base: str) -> bool:
    """Whether `api_base` belongs to the provider, and so may receive its default key.

    `default_api_base` counts too: it may come from the same environment as the key.
    """
    if not (api_base and (provider.api_base or provider.domains)):
        return True  # the provider builds the address, or has none but its entries'
    provider_urls = filter(is_http_url, (provider.api_base, default_api_base.strip()))
    return is_in_domains(api_base, provider.domains) or any(
        is_same_origin(api_base, url) for url in provider_urls
    )


def _check_required_keys(endpoint: EndpointConfig, provider: Provider) -> None:
    required = [*provider.required_keys]
    if _requires_api_key(endpoint, provider):
        required.append("api_key")
    for key in required:
        if not (getattr(endpoint, key, None) or endpoint.extra.get(key)):
            variable = provider.env_vars.get(key)
            hint = f"add it, or set {variable}" if variable else "add it"
            raise SettingError(f"{key} is missing; {hint}")


def _find_provider(name: str, entry: object) -> Provider | None:
    if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
        raise SettingError(f"a name must be 1 to {_MAX_NAME_LENGTH} printable characters")
    if not isinstance(entry, dict):
        raise SettingError('it must be an object, such as {"api_type": "openai", ...}')
    api_type = entry.get("api_type")
    if not (isinstance(api_type, str) and (api_type := api_type.strip())):
        raise SettingError(f"api_type must be one of {', '.join(PROVIDERS)}")
    if api_type not in PROVIDERS:
        display_type = escape_unprintable(api_type[:32])
        suggestion = format_suggestion(display_type.lower(), PROVIDERS)
        log.warning(
            "Skipping the hosted model %s: no api_type is %s%s", name, display_type, suggestion
        )
    return PROVIDERS.get(api_type)


def _requires_api_key(endpoint: EndpointConfig, provider: Provider) -> bool:
    """Whether `api_key` is required: only at the provider's default origin."""
    is_default_origin = is_same_origin(endpoint.api_base, provider.api_base)
    return is_default_origin and "api_key" in provider.env_vars and not endpoint.api_key_file
