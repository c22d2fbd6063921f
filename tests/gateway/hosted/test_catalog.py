"""Reading and reloading an api_endpoints.json."""

import json
import subprocess
import sys

import pytest

from llm_core.errors import SettingError
from llm_gateway.hosted import HostedModelCatalog
from llm_gateway.hosted.providers import PROVIDERS
from tests.gateway.hosted.fake_provider import API_KEY, ResponseScript
from tests.support.gateway import GATEWAY_COMMAND, GatewayProcess, parse_events, wait_until

ENTRY = {"api_type": "openai", "model_name": "theirs", "api_key": API_KEY}


@pytest.fixture
def endpoints_file(tmp_path):
    return tmp_path / "api_endpoints.json"


def load_endpoint(entry, **environ):
    return HostedModelCatalog.from_entries({"ours": entry}, environ).models["ours"].endpoint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_catalog_parses_entry_with_all_fastchat_keys(endpoints_file, encoding, caplog):
    entry = ENTRY | {"api_base": "https://llm.example/v1/", "anony_only": True}
    entry |= {"text-arena": False, "vision-arena": True, "custom_system_prompt": True}
    entry["recommended_config"] = {"temperature": 0.7, "top_p": 1, "max_new_tokens": 64}
    text = json.dumps({"通义 2.5": entry}, indent=2, ensure_ascii=False)
    endpoints_file.write_text(text, encoding, newline="\r\n")
    endpoint = HostedModelCatalog(endpoints_file, {}).models["通义 2.5"].endpoint
    assert (endpoint.api_base, endpoint.api_key) == ("https://llm.example/v1", API_KEY)
    assert (endpoint.anony_only, endpoint.text_arena, endpoint.vision_arena) == (True, False, True)
    defaults = endpoint.recommended_config
    assert (defaults.temperature, defaults.top_p, defaults.max_new_tokens) == (0.7, 1, 64)
    assert API_KEY not in repr(endpoint)
    assert not caplog.text


@pytest.mark.parametrize("empty_value", [None, "", " "])
def test_null_or_empty_entry_values_use_defaults(empty_value):
    names = ("model_name", "api_base", "api_key", "anony_only", "text-arena", "recommended_config")
    endpoint = load_endpoint(
        ENTRY | dict.fromkeys(names, empty_value), OPENAI_API_KEY=f"{API_KEY}\n"
    )
    assert (endpoint.model_name, endpoint.api_key) == ("ours", API_KEY)
    assert (endpoint.anony_only, endpoint.text_arena, endpoint.vision_arena) == (False, True, False)
    assert endpoint.api_base == "https://api.openai.com/v1"


@pytest.mark.parametrize(
    ("api_type", "variable"),
    [
        ("openai_o1", "OPENAI_API_KEY"),
        ("anthropic_message", "ANTHROPIC_API_KEY"),
        ("gemini", "GEMINI_API_KEY"),
        ("mistral", "MISTRAL_API_KEY"),
        ("nvidia", "NVIDIA_API_KEY"),
        ("cohere", "CO_API_KEY"),
        ("reka", "REKA_API_KEY"),
        ("yandexgpt", "YANDEXGPT_API_KEY"),
    ],
)
def test_api_key_defaults_to_fastchat_environment_variable(api_type, variable):
    entry = {"api_type": api_type, "folder_id": "b1g"}
    assert load_endpoint(entry, **{variable: API_KEY}).api_key == API_KEY
    assert load_endpoint(entry | {"api_key": "own"}, **{variable: API_KEY}).api_key == "own"
    assert (
        load_endpoint(entry | {"api_base": "https://llm.example"}, **{variable: API_KEY}).api_key
        == ""
    )
    with pytest.raises(SettingError, match=f'"ours": api_key is missing; .* set {variable}'):
        load_endpoint(entry)


@pytest.mark.parametrize(
    ("api_type", "api_base", "expected_key"),
    [
        ("openai", "https://API.openai.com:443/v1", API_KEY),
        ("openai", "https://eu.api.openai.com/v1", API_KEY),
        ("openai", "http://api.openai.com/v1", ""),
        ("openai", "https://api.openai.com.llm.example/v1", ""),
        ("openai", "https://llm.example/api.openai.com", ""),
        ("openai", "https://api.mistral.ai/v1", ""),
        ("cohere", "https://api.cohere.com/v1", API_KEY),
        ("nvidia", "https://api.nvcf.nvidia.com/v2/nvcf/pexec/functions", API_KEY),
        ("anthropic", None, API_KEY),
        ("anthropic", "https://api.anthropic.com", API_KEY),
        ("anthropic", "https://proxy.example/v1", API_KEY),
        ("anthropic", "https://proxy.example:8443", ""),
    ],
)
def test_variable_key_goes_only_to_the_providers_address(api_type, api_base, expected_key, caplog):
    environ = {PROVIDERS[api_type].env_vars["api_key"]: API_KEY}
    environ["ANTHROPIC_BASE_URL"] = "https://proxy.example"
    endpoint = load_endpoint({"api_type": api_type, "api_base": api_base}, **environ)
    assert endpoint.api_key == expected_key
    assert ("api_key_env" in caplog.text) == (not expected_key)


def test_api_key_env_sends_a_variable_to_any_address():
    entry = {"api_type": "openai", "api_base": "https://llm.example", "api_key_env": "PROXY_KEY"}
    assert load_endpoint(entry, PROXY_KEY=API_KEY, OPENAI_API_KEY="other").api_key == API_KEY
    with pytest.raises(SettingError, match="api_key_env names a variable that is unset"):
        load_endpoint(entry, OPENAI_API_KEY="other")


def test_vertex_project_and_location_default_to_environment():
    endpoint = load_endpoint({"api_type": "vertex"}, GCP_PROJECT_ID="acme", GCP_LOCATION="us-east5")
    assert (endpoint.project_id, endpoint.location) == ("acme", "us-east5")


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"api_type": None}, "api_type must be one of openai"),
        ({"api_type": [API_KEY]}, "api_type must be"),
        ({"api_key": [API_KEY]}, "api_key: Expected `str`"),
        ({"api_key": f"{API_KEY}\r\nX-More: 1"}, "api_key holds a space"),
        ({"api_key": f"“{API_KEY}”"}, "api_key holds"),
        ({"model_name": {"a": API_KEY}}, "model_name: Expected `str`"),
        ({"description": "\ud83d"}, "description"),
        ({"api_base": API_KEY}, "api_base must be a URL"),
        ({"api_base": f"ftp://{API_KEY}"}, "api_base must be a URL"),
        ({"api_base": f"https://host:{API_KEY}"}, "api_base must be a URL"),
        ({"api_base": f"https://me:{API_KEY}@host/v1"}, "api_base may not hold a password"),
        ({"api_base": f"https://host/v1?key={API_KEY}"}, "api_base may not hold"),
        ({"anony_only": API_KEY}, "anony_only: Expected `bool`"),
        ({"text-arena": 7}, "text-arena: Expected `bool`"),
        ({"recommended_config": {"temperature": 70}}, "recommended_config.temperature"),
        ({"recommended_config": {"top_p": float("nan")}}, "recommended_config"),
        ({"api_type": "yandexgpt"}, "folder_id is missing"),
        ({"api_type": "vertex"}, "project_id is missing; add it, or set GCP_PROJECT_ID"),
        ({"api_type": "vertex", "location": f"evil.example/{API_KEY}"}, "location"),
    ],
)
def test_invalid_entry_error_names_key_and_omits_value(endpoints_file, overrides, expected_error):
    endpoints_file.write_text(json.dumps({"valid": ENTRY, "ours": ENTRY | overrides}))
    with pytest.raises(SettingError) as raised:
        HostedModelCatalog(endpoints_file, {})
    assert str(raised.value).startswith(f'{endpoints_file}: entry "ours": {expected_error}')
    assert API_KEY.lower()[3:] not in str(raised.value).lower()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f'{{"a": {{\n"api_key": "{API_KEY}",\n}}}}', "not valid JSON at line [23]"),
        ("", "not valid JSON at line 1"),
        (f'["{API_KEY}"]', "must hold a JSON object"),
        (f'{{"api_key": "{API_KEY}"}}', 'entry "api_key": it must be an object'),
        ('{"a\\nb": {}}', "a name must be 1 to 256 printable characters"),
        (None, "is missing"),
    ],
)
def test_invalid_endpoints_file_error_names_cause(endpoints_file, content, cause):
    if content is not None:
        endpoints_file.write_text(content)
    with pytest.raises(SettingError, match=cause) as raised:
        HostedModelCatalog(endpoints_file, {})
    assert API_KEY not in str(raised.value)


def test_catalog_skips_unknown_api_type_and_warns_of_misspelled_key(caplog):
    entries = {"old": {"api_type": "bard", "api_key": 7}, "ours": ENTRY | {"anony-only": True}}
    assert [*HostedModelCatalog.from_entries(entries, {}).models] == ["ours"]
    assert "Skipping the hosted model old: no api_type is bard" in caplog.text
    assert "'anony-only', which is unused (did you mean anony_only?)" in caplog.text


def test_failed_reload_keeps_previous_models_and_logs_once(endpoints_file, caplog):
    endpoints_file.write_text(json.dumps({"first": ENTRY}))
    catalog = HostedModelCatalog(endpoints_file, {})
    for count, invalid_content in enumerate(
        ["{", json.dumps({"second": ENTRY, "third": {}}), None], 1
    ):
        endpoints_file.write_text(invalid_content) if invalid_content else endpoints_file.unlink()
        assert not catalog.reload()
        assert not catalog.reload()
        assert [*catalog.models] == ["first"]
        assert caplog.text.count("the hosted models stay as they were") == count
    endpoints_file.write_text(json.dumps({"second": ENTRY}))
    assert (catalog.reload(), catalog.reload()) == (True, False)
    assert [*catalog.models] == ["second"]


async def test_gateway_reloads_endpoints_file_without_interrupting_streams(
    endpoints_file, provider
):
    endpoints_file.write_text(json.dumps({"first": provider.build_entry("openai")}))
    async with GatewayProcess(f"--register={endpoints_file}") as gateway:
        provider.reset(outcome="hang")
        open_stream = await gateway.post_chat(model="first", stream=True)
        provider.script = ResponseScript()
        endpoints_file.write_text("{")
        await wait_until(lambda: "stay as they were" in gateway.log)
        assert await gateway.get_chat_status(model="first") == 200
        endpoints_file.write_text(json.dumps({"second": provider.build_entry("openai")}))
        await wait_until(lambda: "Reloaded" in gateway.log)
        statuses = [await gateway.get_chat_status(model=name) for name in ("first", "second")]
        assert statuses == [404, 200]
        assert len(provider.in_flight_bodies) == 1
        provider.requests[0].transport.abort()
        assert len(parse_events(await open_stream.read())) == 5


def test_gateway_command_rejects_invalid_file_without_traceback(endpoints_file):
    endpoints_file.write_text(json.dumps({"ours": ENTRY | {"api_base": 1}}))
    result = subprocess.run(
        [*GATEWAY_COMMAND, "--register", endpoints_file],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode != 0
    assert 'entry "ours": api_base' in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr


def test_no_sdk_is_imported_for_entries_that_need_none():
    program = f"""
import sys
from llm_gateway.hosted import HostedModelCatalog
HostedModelCatalog.from_entries({{"ours": {ENTRY}}}, {{}})
print([name for name in ("anthropic", "google.auth", "pydantic") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
