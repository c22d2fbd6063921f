"""A runtime behind a gateway: one trace across both, and the runtime's own CORS headers."""

import pytest
import requests

from tests.support.gateway import GatewayProcess
from tests.support.servers import start_runtime, wait_until
from tests.support.span_receiver import parse_attributes, run_span_receiver
from tests.support.tiny_models import create_tiny_model, save_model

ORIGIN = "https://app.example.com"


@pytest.fixture(scope="module")
def receiver():
    with run_span_receiver() as server:
        yield server


@pytest.fixture(scope="module")
def traced_runtime(tmp_path_factory, receiver):
    model = create_tiny_model("llama", hidden_size=32)
    with start_runtime(
        save_model(model, tmp_path_factory.mktemp("tiny")),
        ENGINE="deepspeed",
        MODEL_ID="tiny",
        OPENAI_API_KEYS="secret",
        ALLOWED_ORIGINS=ORIGIN,
        **receiver.environ,
    ) as server:
        yield server


def test_preflight_from_allowed_origin_needs_no_key(traced_runtime):
    headers = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
    response = requests.options(f"{traced_runtime.url}/v1/models", headers=headers, timeout=60)
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, ORIGIN)


async def test_runtime_span_is_a_child_of_the_gateways(traced_runtime, receiver):
    option = f"--backend=main={traced_runtime.url}"
    async with GatewayProcess(option, environ=receiver.environ) as gateway:
        response = await gateway.post_chat(key="secret", max_tokens=2)
        usage = (await response.json())["usage"]
        (parent,) = wait_until(lambda: receiver.find_spans("llmservice-gateway"))
    (child,) = wait_until(lambda: receiver.find_spans("llmservice-runtime"))
    assert (child.trace_id, child.parent_span_id) == (parent.trace_id, parent.span_id)
    expected_attributes = {
        "gen_ai.request.model": "tiny",
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "llmservice.key_name": "key-1",
        "llmservice.request_id": response.headers["X-Request-Id"],
    }
    assert expected_attributes.items() <= parse_attributes(child.attributes).items()
