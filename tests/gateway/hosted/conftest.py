import contextlib
import json
import os
import socket

import pytest

from llm_gateway.hosted import HostedModelCatalog
from llm_gateway.hosted.providers import PROVIDERS
from tests.gateway.hosted.fake_provider import FakeProvider
from tests.support.gateway import CHAT_PATH
from tests.support.servers import build_user_messages


@pytest.fixture(scope="module")
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture(scope="module", autouse=True)
def _isolate_from_real_providers(closed_port):
    """Unset real API keys, and make providers and metadata servers unreachable."""
    with pytest.MonkeyPatch.context() as patch:
        provider_env_vars = {
            name for provider in PROVIDERS.values() for name in provider.env_vars.values()
        }
        for name in [*os.environ]:
            if (
                name in provider_env_vars
                or name.lower().endswith("_proxy")
                or name.startswith("ANTHROPIC_")
            ):
                patch.delenv(name)
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            patch.setenv(name, f"http://{closed_port}")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", os.devnull)  # stops google-auth's search
        yield


@pytest.fixture
async def provider():
    async with FakeProvider() as fake_provider:
        yield fake_provider


@pytest.fixture
async def create_hosted_model(provider):
    """Yield a factory that builds the model `ours` in-process and returns its chat function."""
    async with contextlib.AsyncExitStack() as cleanup:

        def create_model(api_type, **entry):
            provider.reset(api_type)
            catalog = HostedModelCatalog.from_entries(
                {"ours": provider.build_entry(api_type, **entry)}, {}
            )
            cleanup.push_async_exit(catalog)

            async def chat(**fields):
                body = json.dumps({"messages": build_user_messages("Hi"), **fields}).encode()
                parts = catalog.models["ours"].generate_response(CHAT_PATH, body)
                response = b"".join([part async for part in parts])
                return response if fields.get("stream") else json.loads(response)

            return chat

        yield create_model
