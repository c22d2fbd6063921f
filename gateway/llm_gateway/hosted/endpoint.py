"""Parses one entry of `api_endpoints.json`. Errors never quote values, which may be API keys."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from llm_core.contracts.router_contract import CLOUD_ID_PATTERN, REGION_PATTERN
from llm_core.errors import RequestError, SettingError, format_suggestion
from llm_core.http.urls import is_http_url, may_contain_secret
from llm_core.openai.parsing import parse_json

log = logging.getLogger(__name__)

_HEADER_SAFE_PATTERN = re.compile(r"[!-~]*")
_Temperature = Annotated[float, Meta(ge=0, le=2)]
_CloudId = Annotated[str, Meta(pattern=rf"\A{CLOUD_ID_PATTERN}\Z")]
_Region = Annotated[str, Meta(pattern=rf"\A{REGION_PATTERN}\Z")]


class RecommendedConfig(Struct, frozen=True):
    temperature: _Temperature | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class EndpointConfig(Struct, frozen=True, kw_only=True):
    api_type: str
    model_name: str
    api_base: str = ""
    api_key: str = ""
    api_key_file: str = ""
    api_key_env: str = ""
    recommended_config: RecommendedConfig = RecommendedConfig()
    anony_only: bool = False
    text_arena: bool = field(default=True, name="text-arena")
    vision_arena: bool = field(default=False, name="vision-arena")
    description: str = ""
    link: str = ""
    folder_id: _CloudId = ""
    fixed_temperature: _Temperature | None = None
    client_name: Annotated[str, Meta(pattern=r"\A[ -~]+\Z")] = ""
    project_id: _CloudId = ""
    location: _Region = ""
    extra: dict[str, Any] = field(default_factory=dict)  # unknown keys, for provider plugins

    def __repr__(self) -> str:
        return f"<Endpoint {self.api_type} {self.model_name}>"


_KNOWN_KEYS = frozenset(EndpointConfig.__struct_encode_fields__) - {"extra"}


def parse_endpoint(
    name: str, entry: Mapping[str, Any], defaults: Mapping[str, str]
) -> EndpointConfig:
    """Validate `entry` and apply `defaults`. Null and "" mean unset, as in FastChat's files."""
    values: dict[str, Any] = {"model_name": name}
    for key, value in (*defaults.items(), *entry.items()):
        if (trimmed := value.strip() if isinstance(value, str) else value) not in (None, ""):
            values[key] = trimmed
    extra = {key: values.pop(key) for key in values.keys() - _KNOWN_KEYS}
    for key in extra.keys() - defaults.keys():
        if suggestion := format_suggestion(key[:100].lower(), _KNOWN_KEYS):
            log.warning(
                "The hosted model %s has the key %r, which is unused%s", name, key, suggestion
            )
    endpoint = _validate_entry(values)
    validate_api_key(endpoint.api_key, "api_key")
    return msgspec.structs.replace(
        endpoint, api_base=_normalize_api_base(endpoint.api_base), extra=extra
    )


def validate_api_key(key: str, source: str) -> None:
    """Raise SettingError, naming `source`, if `key` is not valid in an HTTP header."""
    if not _HEADER_SAFE_PATTERN.fullmatch(key):
        raise SettingError(f"{source} holds a space, a line break or a character that is not ASCII")


def _validate_entry(values: dict[str, Any]) -> EndpointConfig:
    for key, value in values.items():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            raise SettingError(f"{key} holds NaN, an infinity or an unpaired surrogate") from None
    try:
        return parse_json(json.dumps(values), EndpointConfig)
    except RequestError as error:
        raise SettingError(str(error)) from None


def _normalize_api_base(text: str) -> str:
    if not text:
        return ""
    if not is_http_url(text):
        raise SettingError("api_base must be a URL such as https://HOST/v1")
    if may_contain_secret(text):
        raise SettingError("api_base may not hold a password, a query or a #; use api_key")
    return text.rstrip("/")
