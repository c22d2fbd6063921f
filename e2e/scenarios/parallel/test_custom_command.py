"""vLLM's own server as a custom command, behind a router that enforces the API keys."""

from e2e.clients import build_chat_request
from e2e.pods.http_client import ClientRequest
from tests.support.llmservices import (
    build_small_service,
    get_container_ids,
    list_model_pods,
    list_router_pods,
    wait_for_reason,
)
from tests.support.shell import wait_for

NAME = "stock"
COMMAND = [
    *("vllm", "serve", "/data/model", "--port=8501"),
    *(f"--served-model-name={NAME}", "--dtype=float32", "--enforce-eager", "--max-model-len=256"),
]
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def test_router_authenticates_rate_limits_and_rotates_keys_for_custom_command(
    kubectl, client, rotate_keys
):
    def get_all_container_ids():
        return get_container_ids(list_router_pods(kubectl, NAME) + list_model_pods(kubectl, NAME))

    def send_chat(key):
        return client.connect_to_service(NAME, key).send(build_chat_request(model=NAME))

    kubectl.apply_secret("keys", {"spring": "old"})
    router = {"replicas": 1, "limits": {"tokensPerMinute": 1}}  # one response exceeds it
    spec = {"command": COMMAND, "apiKeys": {"secretName": "keys"}, "router": router}
    startup_resources = {"requests": {"cpu": "400m"}}
    kubectl.apply(build_small_service(NAME, VARIABLES, resources=startup_resources, **spec))
    wait_for_reason(kubectl, NAME, "Serving")
    initial_ids = get_all_container_ids()

    assert send_chat("").status == 401
    assert send_chat("old").error is None
    rejected = send_chat("old")
    assert rejected.status == 429
    assert int(rejected.headers["retry-after"]) > 60

    rotate_keys(kubectl, "keys", {"summer": "new"})
    new_key_client = client.connect_to_service(NAME, "new")
    wait_for("the new key", lambda: new_key_client.send(ClientRequest("/v1/models")).status == 200)
    assert send_chat("new").error is None
    assert send_chat("old").status == 401
    assert get_all_container_ids() == initial_ids
