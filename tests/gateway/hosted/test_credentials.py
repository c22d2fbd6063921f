"""API key files, Google access tokens, and egress through an HTTP proxy."""

import asyncio
import json
from dataclasses import replace

import pytest

from llm_core.errors import RequestError
from llm_gateway.hosted import HostedModelCatalog
from llm_gateway.hosted.providers import PROVIDERS
from tests.gateway.hosted.fake_provider import API_KEY
from tests.support.gateway import CHAT_PATH
from tests.support.servers import build_user_messages


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "key"


@pytest.mark.parametrize("api_type", ["openai", "anthropic"])
async def test_api_key_file_is_reread_after_rotation(
    create_hosted_model, provider, key_file, api_type
):
    key_file.write_text("revoked")
    chat = create_hosted_model(api_type, api_key=None, api_key_file=str(key_file))
    with pytest.raises(RequestError, match="key or settings for ours are invalid"):
        await chat()
    key_file.write_text(f"{API_KEY}\r\n", "utf-8-sig")
    await chat()
    sent_headers = [request.headers["Authorization"] for request in provider.requests]
    assert sent_headers == ["Bearer revoked", f"Bearer {API_KEY}"]


@pytest.mark.parametrize(
    ("api_type", "content", "cause"),
    [
        ("openai", None, "cannot be read: No such file"),
        ("openai", b"\n", "is empty"),
        ("openai", API_KEY.encode("utf-16"), "is not UTF-8"),
        ("openai", f"{API_KEY}\nX-More: 1".encode(), "holds a space, a line break"),
        ("openai", API_KEY.encode() * 4000, "is over 64 KiB"),
        ("vertex", API_KEY.encode(), "must hold a service account's JSON key"),
        ("vertex", b'{"type": "external_account"}', "must hold a service account's JSON key"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_unusable_key_file_returns_502_and_logs_cause(
    create_hosted_model, provider, key_file, caplog, api_type, content, cause
):
    if content:
        key_file.write_bytes(content)
    with pytest.raises(RequestError) as raised:
        await create_hosted_model(api_type, api_key_file=str(key_file))()
    assert (raised.value.status, raised.value.code) == (502, "provider_misconfigured")
    assert f"api_key_file {cause}" in caplog.text
    assert API_KEY not in caplog.text
    assert not provider.requests


async def test_google_token_is_cached_until_service_account_rotates(
    create_hosted_model, provider, key_file
):
    key_file.write_text(provider.create_service_account())
    chat = create_hosted_model("vertex", api_key_file=str(key_file))
    await asyncio.gather(chat(), chat(), chat())
    assert provider.token_request_count == 1
    key_file.write_text(provider.create_service_account())
    await chat()
    assert provider.token_request_count == 2


async def test_vertex_uses_default_credentials_without_key_file(
    provider, key_file, monkeypatch, caplog
):
    async def echo_key(call):
        yield call.key

    monkeypatch.setitem(PROVIDERS, "vertex", replace(PROVIDERS["vertex"], chat=echo_key))
    entry = {"api_type": "vertex", "project_id": "acme", "api_key": "ignored"}
    entry["api_base"] = "https://us-east5-aiplatform.googleapis.com"
    model = HostedModelCatalog.from_entries({"ours": entry}, {}).models["ours"]
    body = json.dumps({"messages": build_user_messages("Hi")}).encode()
    with pytest.raises(RequestError, match="are invalid"):
        await anext(model.generate_response(CHAT_PATH, body))
    assert "Google gave no token" in caplog.text
    key_file.write_text(provider.create_service_account())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    (response,) = [json.loads(part) async for part in model.generate_response(CHAT_PATH, body)]
    assert response["choices"][0]["message"]["content"] == API_KEY


@pytest.mark.parametrize("api_type", ["vertex", "anthropic_message_vertex"])
async def test_google_default_credentials_are_not_sent_to_other_hosts(
    create_hosted_model, provider, key_file, monkeypatch, api_type
):
    key_file.write_text(provider.create_service_account())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    with pytest.raises(RequestError, match="are invalid"):
        await create_hosted_model(api_type, api_key=None)()
    assert API_KEY not in provider.requests[0].headers.get("Authorization", "")
    assert provider.token_request_count == 0


async def test_anthropic_sdk_sends_no_credentials_from_the_environment(
    create_hosted_model, provider, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "secret")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "authorization: secret\nX-Proxy-Key: secret")
    await create_hosted_model("anthropic")()
    assert "secret" not in str(provider.requests[0].raw_headers)


async def test_entry_without_key_sends_no_authorization_header(create_hosted_model, provider):
    with pytest.raises(RequestError):
        await create_hosted_model("openai", api_key=None)()
    assert "Authorization" not in provider.requests[0].headers


@pytest.mark.parametrize("api_type", ["mistral", "anthropic"])
async def test_provider_request_uses_http_proxy_variable(
    create_hosted_model, provider, closed_port, monkeypatch, api_type
):
    monkeypatch.setenv("HTTP_PROXY", provider.url)
    monkeypatch.delenv("NO_PROXY")
    await create_hosted_model(api_type, api_base=f"http://{closed_port}")()
    assert provider.requests[0].headers["Host"] == closed_port
