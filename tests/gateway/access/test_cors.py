"""Allowed origins, together with authentication and CSRF protection."""

import json

import pytest

from llm_core.errors import SettingError
from llm_core.settings import read_settings
from llm_gateway.server.options import parse_allowed_origins
from tests.support.gateway import (
    CHAT_PATH,
    FakeBackend,
    GatewayProcess,
    respond_as_replica,
    run_gateway_with_backends,
)
from tests.support.servers import build_user_messages

ORIGIN = "https://app.example.com"
OTHER_ORIGINS = [f"{ORIGIN}.example.net", f"{ORIGIN}:8443", "http://app.example.com", "null"]
BODY = {"model": "main", "messages": build_user_messages("Hi")}
ALLOW_ORIGIN = "Access-Control-Allow-Origin"


async def send_preflight(gateway, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    return await gateway.http.options(CHAT_PATH, headers=headers)


async def test_no_origin_is_allowed_by_default():
    async with run_gateway_with_backends(1) as (gateway, _):
        assert ALLOW_ORIGIN not in (await send_preflight(gateway, ORIGIN)).headers


async def test_only_named_origins_can_read_responses():
    async def respond_with_wildcard(request, body):
        response = await respond_as_replica(request, body)
        response.headers[ALLOW_ORIGIN] = "*"
        return response

    options = f"--allowed-origins={ORIGIN}", "--api-keys=secret"
    async with run_gateway_with_backends(1, *options) as (gateway, backend):
        backend.handler = respond_with_wildcard
        preflight = await send_preflight(gateway, ORIGIN)
        assert (preflight.status, preflight.headers[ALLOW_ORIGIN]) == (200, ORIGIN)
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        for key, status in [("secret", 200), ("wrong", 401)]:
            headers = {"Origin": ORIGIN, "Authorization": f"Bearer {key}"}
            response = await gateway.http.post(CHAT_PATH, json=BODY, headers=headers)
            assert (response.status, response.headers.getall(ALLOW_ORIGIN)) == (status, [ORIGIN])
        for origin in OTHER_ORIGINS:
            assert ALLOW_ORIGIN not in (await send_preflight(gateway, origin)).headers
            headers = {"Origin": origin, "Authorization": "Bearer secret"}
            response = await gateway.http.post(CHAT_PATH, json=BODY, headers=headers)
            assert (ALLOW_ORIGIN in response.headers, response.headers["Vary"]) == (False, "Origin")


async def test_csrf_protection_exempts_only_allowed_origins(tmp_path):
    async with FakeBackend() as backend:
        entry = {"model_name": "m", "api_type": "openai", "api_base": backend.url, "api_key": "k"}
        (path := tmp_path / "endpoints.json").write_text(json.dumps({"hosted": entry}))
        options = f"--backend=main={backend.url}", f"--register={path}"
        async with GatewayProcess(*options, environ={"ALLOWED_ORIGINS": ORIGIN}) as gateway:
            for origin in [ORIGIN, *OTHER_ORIGINS]:
                headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
                response = await gateway.http.post(
                    CHAT_PATH, data=json.dumps(BODY), headers=headers
                )
                assert response.status == (200 if origin == ORIGIN else 403)


def test_runtime_and_gateway_normalize_origins_alike():
    environ = {
        "ALLOWED_ORIGINS": "HTTPS://App.Example.com:443/, http://[::1]:3000,app://obsidian.md"
    }
    expected = [ORIGIN, "http://[::1]:3000", "app://obsidian.md"]
    assert parse_allowed_origins(None, environ) == expected
    assert list(read_settings([], environ).allowed_origins) == expected


@pytest.mark.parametrize(
    "text", ["*", "null", "example.com", "https://*.example.com", f"{ORIGIN}/a"]
)
def test_invalid_origin_is_rejected(text):
    with pytest.raises(SettingError, match="origins like https://"):
        parse_allowed_origins(text, {})
    with pytest.raises(SettingError, match="origins like https://"):
        read_settings([], {"ALLOWED_ORIGINS": text})
