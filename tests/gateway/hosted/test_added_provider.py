"""The example of docs/guides/add-a-provider.md, installed as that page says."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from llm_core.errors import SettingError
from llm_gateway.hosted import register_provider
from tests.gateway.hosted.fake_provider import API_KEY, USAGE
from tests.support.gateway import GatewayProcess, parse_events, read_error
from tests.support.servers import build_user_messages

GUIDE_PATH = Path(__file__).parents[3] / "docs/guides/add-a-provider.md"


def read_example(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL)[1]


def install_example(directory):
    (directory / "acme_provider.py").write_text(read_example("python"))
    (dist_info := directory / "acme-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(read_example("toml"))["project"]["entry-points"].items()
    entry_points = "".join(f"{name} = {module}\n" for name, module in entries.items())
    (dist_info / "entry_points.txt").write_text(f"[{group}]\n{entry_points}")


def encode_json_lines(*events):
    return [json.dumps(event).encode() + b"\n" for event in events]


async def test_documented_example_provider_serves_model(tmp_path, monkeypatch, provider):
    install_example(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ACME_API_KEY", API_KEY)
    endpoints_file = tmp_path / "api_endpoints.json"
    endpoints_file.write_text(read_example("json").replace("https://acme.example", provider.url))
    final_event = {"text": "lo", "tokens": {"in": 11, "out": 5}, "truncated": True}
    async with GatewayProcess(f"--register={endpoints_file}") as gateway:
        provider.raw_response = encode_json_lines({"text": "Hel"}, final_event)
        response = await (
            await gateway.post_chat(model="acme-large", max_completion_tokens=5)
        ).json()
        (choice,) = response["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello", "length")
        assert response["usage"] == USAGE
        assert provider.bodies == [
            {"engine": "large-2", "turns": build_user_messages("Hi"), "max_tokens": 5}
        ]
        assert provider.requests[0].headers["X-Acme-Key"] == API_KEY

        provider.raw_response = encode_json_lines(
            {"text": "Hel"}, {"problem": f"{API_KEY} has melted"}
        )
        *_, content_event, error_event = parse_events(
            await (await gateway.post_chat(model="acme-large", stream=True)).read()
        )
        assert content_event["choices"][0]["delta"] == {"content": "Hel"}
        assert (
            error_event["error"]["message"]
            == "the provider of acme-large failed: [hidden] has melted"
        )

        error = await read_error(await gateway.post_chat(model="acme-large", seed=1))
        assert error["param"] == "seed"


def test_register_provider_rejects_duplicate_name_and_non_generator():
    async def generate_text(call):
        yield "Hi"

    with pytest.raises(SettingError, match="openai is already registered"):
        register_provider("openai", fields=())(generate_text)
    with pytest.raises(SettingError, match="must be an async generator"):
        register_provider("plain", fields=())(lambda call: "Hi")
