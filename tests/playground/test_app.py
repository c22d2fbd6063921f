"""The runtime's playground routes. They need no engine, so none is started."""

import asyncio
import re
import socket
from types import SimpleNamespace

import aiohttp
import pytest

from llm_core.errors import SettingError
from llm_core.http.api_keys import ApiKeyStore
from llm_core.http.server import HttpServer
from llm_core.settings import read_settings
from llm_gateway.arena import PlaygroundConfig
from llm_playground.static_files import load_static_files
from llm_runtime.api.app import create_app
from llm_runtime.model.manager import ModelManager
from llm_runtime.model.sampling_defaults import SamplingDefaults
from llm_runtime.prompts import registry
from tests.support.gateway import FakeBackend, read_error
from tests.support.playground import respond_as_moderator
from tests.support.servers import build_user_messages

AUTH_HEADERS = {"Authorization": "Bearer sesame"}


@pytest.fixture
async def runtime_app():
    """A runtime on its public port, with an API key and a moderator."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    async with (
        FakeBackend() as moderator,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http,
    ):
        moderator.handler = respond_as_moderator
        environment = {"MODERATION_URL": moderator.url, "MODERATION_API_KEY": "own"}
        settings = read_settings([f"--public-port={port}"], environment)
        manager = ModelManager(settings, None, ApiKeyStore(["sesame"]), [], 1)
        server = HttpServer(create_app(manager))
        server_task = asyncio.create_task(server.serve([listener]))
        yield SimpleNamespace(http=http, manager=manager, moderator=moderator)
        server.should_exit = True
        await server_task


async def test_static_files_need_no_api_key_under_any_path_prefix(runtime_app):
    for prefix in ("", "/a/b", "/playground"):
        page = await runtime_app.http.get(f"{prefix}/")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        for path in re.findall(r'(?:src|href)="(playground/.*?)"', await page.text()):
            assert (await runtime_app.http.get(f"{prefix}/{path}")).status == 200
    unchanged = await runtime_app.http.get("/", headers={"If-None-Match": page.headers["ETag"]})
    assert unchanged.status == 304


async def test_public_port_requires_api_key_for_other_routes_and_hides_metrics(runtime_app):
    for path in ("/playground/models", "/playground/..%2fpage.py", "/a/v1/models", "/a/metrics"):
        assert (await runtime_app.http.get(path)).status == 401
    assert (await runtime_app.http.post("/playground/chat")).status == 401
    for path in ("/metrics", "/metrics/", "/metrics/router"):
        assert (await runtime_app.http.get(path, headers=AUTH_HEADERS)).status == 404


async def test_browser_is_redirected_to_prefix_with_trailing_slash(runtime_app):
    async def get_redirect_location(path):
        response = await runtime_app.http.get(
            path, headers={"Accept": "text/html"}, allow_redirects=False
        )
        return response.headers.get("Location")

    assert await get_redirect_location("/team/qwen") == "./qwen/"
    assert await get_redirect_location("/a/b:%0d%0ac") == "./b%3A%0D%0Ac/"
    assert await get_redirect_location("/ready") is None


async def test_moderator_receives_moderation_key_instead_of_caller_key(runtime_app):
    response = await runtime_app.http.post(
        "/playground/chat", json={"messages": build_user_messages("rude")}, headers=AUTH_HEADERS
    )
    assert (await read_error(response))["code"] == "moderation_flagged"
    assert [headers["Authorization"] for headers in runtime_app.moderator.headers] == ["Bearer own"]


async def test_model_list_reports_startup_stage_then_registered_model_info(
    runtime_app, monkeypatch
):
    loading = await runtime_app.http.get("/playground/models", headers=AUTH_HEADERS)
    assert "starting" in (await read_error(loading))["message"]

    monkeypatch.setattr(registry, "_MODEL_INFO", {})
    registry.register_model_info("harbor-7b", "Harbor", "https://example.com", "For pilots.")
    info = SimpleNamespace(task="generate", supports_images=False)
    defaults = dict.fromkeys(["Harbor-7B", "sql"], SamplingDefaults())
    runtime_app.manager.get_model = lambda: SimpleNamespace(
        names=[*defaults], created=0, engine_info=info, sampling_defaults=defaults
    )
    model_list = await (
        await runtime_app.http.get("/playground/models", headers=AUTH_HEADERS)
    ).json()
    described = [
        (model["name"], model["title"], model["description"]) for model in model_list["models"]
    ]
    assert described == [("Harbor-7B", "Harbor", "For pilots."), ("sql", "", "")]


@pytest.mark.parametrize(
    "url", ["host/token", "ftp://token", "http://me:token@host", "http://h:token", "http://to ken"]
)
def test_invalid_moderation_url_is_rejected_without_being_echoed(url):
    for read in (
        read_settings,
        lambda _, environ: PlaygroundConfig.from_options(None, None, environ),
    ):
        with pytest.raises(SettingError, match=r"^MODERATION_URL is not allowed; use the http"):
            read([], {"MODERATION_URL": url})


def test_translations_have_same_keys_and_placeholders():
    def read_placeholders(language):
        source = load_static_files()[f"/playground/languages/{language}.js"].content.decode()
        found = re.findall(r'^  (\w+): "(.+)",$', source, re.MULTILINE)
        return {name: set(re.findall(r"{\w+}", text)) for name, text in found}

    assert read_placeholders("en") == read_placeholders("zh")
    sources = b"".join(file.content for file in load_static_files().values()).decode()
    key_usage_pattern = (
        r'(?:(?:createLocalized|createIconButton)\("[\w.-]+", |showError\('
        r'|data-(?:text|label|placeholder)=)"(\w+)"'
    )
    assert (
        {"send", "undo"}
        < set(re.findall(key_usage_pattern, sources))
        <= read_placeholders("en").keys()
    )
