"""The URL, headers and body of the request to each provider."""

import json
import re
from pathlib import Path

import pytest

from llm_core.errors import NotFoundError, RequestError, RequestTooLargeError
from llm_gateway.hosted import Call, HostedModelCatalog
from llm_gateway.hosted.apis.urls import get_vertex_base_url
from llm_gateway.hosted.credentials import GoogleTokenCredentials
from llm_gateway.hosted.providers import PROVIDERS
from tests.gateway.hosted.fake_provider import API_KEY
from tests.support.gateway import CHAT_PATH
from tests.support.servers import build_user_messages

WEATHER_FUNCTION = {"name": "weather", "description": "Now.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER_FUNCTION}]
ROUTE = "/chat/completions"
YANDEX_URL = "https://llm.api.cloud.yandex.net/foundationModels/v1/completion"
GEMINI_URL = "https://generativelanguage.googleapis.com"
AZURE_URL = "https://acme.openai.azure.com"
NVIDIA_FUNCTIONS_URL = "https://api.nvcf.nvidia.com/v2/nvcf/pexec/functions"


class NotSentError(Exception):
    pass


@pytest.fixture
def capture_request(monkeypatch):
    """Return a function that captures a provider call's URL, body and headers without sending."""

    def fake_post(call, url, body, headers=None):
        raise NotSentError(url, body, headers)

    async def fake_get_key(credentials):
        return API_KEY

    async def capture_request(api_type, fields=(), **entry):
        entry |= {
            "api_type": api_type,
            "api_key": API_KEY,
            "folder_id": "b1g",
            "project_id": "acme",
        }
        model = HostedModelCatalog.from_entries({"ours": entry}, {}).models["ours"]
        body = json.dumps(dict(fields, messages=build_user_messages("Hi"))).encode()
        with pytest.raises(NotSentError) as raised:
            await anext(model.generate_response(CHAT_PATH, body))
        return raised.value.args

    monkeypatch.setattr(Call, "post", fake_post)
    monkeypatch.setattr(GoogleTokenCredentials, "get_key", fake_get_key)
    return capture_request


@pytest.mark.parametrize(
    ("api_type", "api_base", "url"),
    [
        ("openai", None, f"https://api.openai.com/v1{ROUTE}"),
        ("openai", "https://llm.example", f"https://llm.example{ROUTE}"),
        ("openai", f"https://llm.example/api/v3{ROUTE}", f"https://llm.example/api/v3{ROUTE}"),
        ("openai", AZURE_URL, f"{AZURE_URL}/openai/v1{ROUTE}"),
        ("openai", f"{AZURE_URL}/openai/v1/", f"{AZURE_URL}/openai/v1{ROUTE}"),
        ("gemini", None, f"{GEMINI_URL}/v1beta/openai{ROUTE}"),
        ("gemini", f"{GEMINI_URL}/v1beta/", f"{GEMINI_URL}/v1beta/openai{ROUTE}"),
        ("gemini", f"{GEMINI_URL}/v1beta/openai/", f"{GEMINI_URL}/v1beta/openai{ROUTE}"),
        ("gemini", "https://proxy.example/v1", f"https://proxy.example/v1{ROUTE}"),
        ("mistral", None, f"https://api.mistral.ai/v1{ROUTE}"),
        ("nvidia", None, f"https://integrate.api.nvidia.com/v1{ROUTE}"),
        ("reka", None, f"https://api.reka.ai/v1{ROUTE}"),
        ("cohere", None, f"https://api.cohere.ai/compatibility/v1{ROUTE}"),
        ("cohere", "https://api.cohere.com/v1", f"https://api.cohere.com/compatibility/v1{ROUTE}"),
        (
            "cohere",
            "https://a.example/compatibility/v1",
            f"https://a.example/compatibility/v1{ROUTE}",
        ),
        ("yandexgpt", None, YANDEX_URL),
        ("yandexgpt", "https://proxy.example/gpt", "https://proxy.example/gpt"),
        (
            "vertex",
            None,
            "https://us-central1-aiplatform.googleapis.com/v1/projects/acme/locations/us-central1"
            f"/endpoints/openapi{ROUTE}",
        ),
    ],
)
async def test_request_url_is_derived_from_api_type_and_base(
    capture_request, api_type, api_base, url
):
    assert (await capture_request(api_type, api_base=api_base))[0] == url


def test_vertex_uses_distinct_hosts_for_global_and_multi_region_locations():
    assert get_vertex_base_url("", "global") == "https://aiplatform.googleapis.com/v1"
    assert get_vertex_base_url("", "eu") == "https://aiplatform.eu.rep.googleapis.com/v1"


async def test_azure_deployment_is_detected_from_model_name(capture_request):
    url, _, headers = await capture_request(
        "openai", model_name="azure 4?", api_base="https://a.example"
    )
    assert url == f"https://a.example/openai/deployments/azure%204%3F{ROUTE}?api-version=2024-10-21"
    assert headers == {"api-key": API_KEY}


async def test_fastchat_nvidia_entry_uses_function_url(capture_request):
    entry = {"model_name": "nemotron-4-340b", "api_base": NVIDIA_FUNCTIONS_URL}
    url, body, _ = await capture_request("nvidia", {"temperature": 0}, **entry)
    assert url == f"{NVIDIA_FUNCTIONS_URL}/b0fcd392-e905-4ab4-8eb9-aeae95c30b37"
    assert (body["temperature"], body["stream"]) == (1e-6, True)


@pytest.mark.parametrize(
    ("api_type", "entry", "request_fields", "expected_fields"),
    [
        ("openai", {}, {"max_tokens": 9, "top_k": 3}, {"max_completion_tokens": 9, "top_k": 3}),
        ("openai", {"api_base": "https://a.example"}, {"max_tokens": 9}, {"max_tokens": 9}),
        ("openai", {"api_base": AZURE_URL}, {"max_tokens": 9}, {"max_completion_tokens": 9}),
        ("openai", {}, {"max_tokens": -1, "max_completion_tokens": 2**53 - 1}, {}),
        ("openai_o1", {}, {"max_tokens": 9, "temperature": 1}, {"max_completion_tokens": 9}),
        ("openai_o1", {"recommended_config": {"temperature": 0.7}}, {"stream": True}, {}),
        (
            "mistral",
            {},
            {"seed": 0, "max_completion_tokens": 9},
            {"random_seed": 0, "max_tokens": 9},
        ),
        ("gemini", {}, {"frequency_penalty": 0, "seed": None, "tools": [], "user": "ann"}, {}),
        ("vertex", {}, {}, {"model": "google/ours"}),
        ("reka", {"model_name": "reka-core-online"}, {}, {"model": "reka-core"}),
        (
            "cohere",
            {"recommended_config": {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 64}},
            {"temperature": 0, "top_p": None},
            {"temperature": 0, "top_p": 0.9, "max_tokens": 64},
        ),
    ],
)
async def test_request_fields_are_translated_for_provider(
    capture_request, api_type, entry, request_fields, expected_fields
):
    _, body, _ = await capture_request(api_type, request_fields, **entry)
    assert body == {"model": "ours", "messages": build_user_messages("Hi")} | expected_fields


async def test_request_is_translated_to_yandex_format(create_hosted_model, provider):
    chat = create_hosted_model(
        "yandexgpt", fixed_temperature=0.3, recommended_config={"top_p": 0.9}
    )
    messages = [{"role": "developer", "content": "Be brief."}, *build_user_messages("Hi")]
    await chat(messages=messages, temperature=0.8, max_tokens=9)
    assert provider.bodies == [
        {
            "modelUri": "gpt://b1g/theirs",
            "completionOptions": {"stream": True, "temperature": 0.3, "maxTokens": 9},
            "messages": [{"role": "system", "text": "Be brief."}, {"role": "user", "text": "Hi"}],
        }
    ]


async def test_assistant_message_is_stripped_of_extra_fields_for_strict_provider(
    create_hosted_model, provider
):
    chat = create_hosted_model("mistral")
    message = (await chat())["choices"][0]["message"] | {"reasoning": "Hm."}
    await chat(messages=[{"role": "developer", "content": "Be brief."}, message])
    assert provider.bodies[1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": message["content"]},
    ]


async def test_system_text_images_and_tool_results_are_translated_to_claude_format(
    create_hosted_model, provider
):
    def build_tool_call(call_id, arguments):
        return {"id": call_id, "function": {"name": "weather", "arguments": arguments}}

    def build_text_part(text):
        return {"type": "text", "text": text}

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    await create_hosted_model("anthropic", recommended_config={"temperature": 0.7, "top_p": 1.0})(
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [build_text_part("Where?"), image]},
            {
                "role": "assistant",
                "tool_calls": [build_tool_call("a", '{"in": "Oslo"}'), build_tool_call("b", "")],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Rain."},
            {"role": "tool", "tool_call_id": "b", "content": "Sun."},
        ],
        tools=TOOLS,
        tool_choice={"type": "function", "function": {"name": "weather"}},
        parallel_tool_calls=False,
        stop="END",
        response_format={"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    )
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    tool_uses = [
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"in": "Oslo"}},
        {"type": "tool_use", "id": "b", "name": "weather", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [build_text_part("Rain.")]},
        {"type": "tool_result", "tool_use_id": "b", "content": [build_text_part("Sun.")]},
    ]
    assert provider.bodies[0] == {
        "model": "theirs",
        "stream": True,
        "max_tokens": 4096,
        "temperature": 0.7,
        "system": [build_text_part("Be brief.")],
        "messages": [
            {
                "role": "user",
                "content": [build_text_part("Where?"), {"type": "image", "source": source}],
            },
            {"role": "assistant", "content": tool_uses},
            {"role": "user", "content": results},
        ],
        "stop_sequences": ["END"],
        "tools": [{"name": "weather", "description": "Now.", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    }


def build_image_messages(url):
    return build_user_messages([{"type": "image_url", "image_url": {"url": url}}])


@pytest.mark.parametrize(
    ("api_type", "fields", "param"),
    [
        ("anthropic", {"seed": 0}, "seed"),
        ("anthropic", {"n": 2}, "n"),
        ("anthropic", {"response_format": {"type": "json_object"}}, "response_format"),
        ("anthropic", {"temperature": "hot"}, "temperature"),
        ("anthropic", {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        (
            "anthropic",
            {"messages": build_user_messages([{"type": "input_audio"}])},
            "messages[0].content[0].type",
        ),
        ("openai_o1", {"temperature": 0.2}, "temperature"),
        ("gemini", {"frequency_penalty": 0.5}, "frequency_penalty"),
        ("mistral", {"logprobs": True}, "logprobs"),
        ("cohere", {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ("reka", {"ignore_eos": True}, "ignore_eos"),
        ("yandexgpt", {"tools": TOOLS}, "tools"),
        ("yandexgpt", {"messages": build_image_messages("https://a.example/cat.png")}, "messages"),
        ("openai", {"modalities": ["text", "audio"]}, "modalities"),
        ("openai", {"messages": []}, "messages"),
    ],
)
async def test_unsupported_field_is_rejected_with_its_name(
    create_hosted_model, provider, api_type, fields, param
):
    with pytest.raises(RequestError) as raised:
        await create_hosted_model(api_type)(**fields)
    assert (raised.value.status, raised.value.param) == (400, param)
    assert param in str(raised.value)
    assert not provider.requests


async def test_vertex_rejects_gcs_image_urls(create_hosted_model, provider, tmp_path):
    (account := tmp_path / "account.json").write_text(provider.create_service_account())
    chat = create_hosted_model("vertex", api_key_file=str(account))
    with pytest.raises(RequestError, match="gs:// file is not allowed"):
        await chat(messages=build_image_messages("GS://private/payroll.png"))
    assert not provider.requests
    await chat(
        messages=[
            *build_user_messages("gs://is/text"),
            *build_user_messages([{"type": "text", "text": "gs://too"}]),
        ]
    )
    assert len(provider.requests) == 1


async def test_json_value_limit_rejects_many_values_but_allows_long_text(create_hosted_model):
    chat = create_hosted_model("openai")
    with pytest.raises(RequestTooLargeError, match="over 200,000"):
        await chat(messages=[{}] * 100_001)
    assert await chat(messages=build_user_messages("Hi") * 28_000)  # 7 JSON delimiters each
    assert await chat(messages=build_user_messages('[{"a", \\' * 200_000))


async def test_hosted_model_rejects_non_chat_paths():
    model = HostedModelCatalog.from_entries(
        {"ours": {"api_type": "openai", "api_key": API_KEY}}, {}
    ).models["ours"]
    with pytest.raises(NotFoundError, match=f"only {CHAT_PATH}"):
        await anext(model.generate_response("/v1/embeddings", b"{}"))


def test_manual_lists_supported_fields_of_each_api_type():
    manual = (Path(__file__).parents[3] / "docs/guides/hosted-models.md").read_text()
    documented_fields = {}
    for types, fields in re.findall(r"^\| (`.*?) \| (.*) \|$", manual.split("## Fields")[1], re.M):
        names = set(re.findall(r"`(\w+)`", fields))
        documented_fields |= dict.fromkeys(
            re.findall(r"`(\w+)`", types), names and names | {"max_tokens"}
        )
    assert documented_fields == {
        name: set(provider.fields or ()) for name, provider in PROVIDERS.items()
    }
