"""A pool on real vLLM, whose services come, change and go while one of them is under load."""

import os

from e2e.clients import build_chat_request
from e2e.pools import build_small_pool, create_model_storage
from llm_core.contracts.container import PORT
from tests.support.llmservices import (
    build_pooled_service,
    get_container_ids,
    list_model_pods,
    list_router_pods,
    wait_for_reason,
    wait_for_routers,
)

POOL = "pool/small"
KEYS = {"secretName": "small-keys"}


def test_services_change_and_fail_alone_with_no_restart(kubectl, client):
    def apply_service(name, path, **spec):
        kubectl.apply(build_pooled_service(name, "small", path, **{"preflight": False} | spec))

    def list_containers():
        return get_container_ids(list_model_pods(kubectl, POOL) + list_router_pods(kubectl, POOL))

    def send_chat(service, api_key=""):
        return client.connect_to_service(service, api_key).send(build_chat_request())

    with create_model_storage(kubectl.namespace, ["first", "second", "corrupt"]) as storage:
        os.truncate(storage / "corrupt/model.safetensors", 100_000)
        kubectl.apply_secret("small-keys", {"support.alice": "support-key", "sql.bob": "sql-key"})
        kubectl.apply(build_small_pool("small", storage))
        apply_service("support", "first", apiKeys=KEYS, preflight=True)
        wait_for_reason(kubectl, "support", "Serving")
        wait_for_routers(kubectl, POOL)  # Serving needs only one of them
        containers = list_containers()

        with client.connect_to_service("support", "support-key").run_steady_load() as results:
            results.wait_for_response_from("support")
            apply_service("sql", "second", apiKeys=KEYS)
            apply_service("broken", "corrupt")
            assert "/corrupt/model.safetensors" in wait_for_reason(kubectl, "broken", "LoadFailed")
            wait_for_reason(kubectl, "sql", "Serving")
            second_response = send_chat("sql", "sql-key")
            assert (second_response.error, second_response.model) == (None, "sql")
            assert send_chat("sql", "support-key").status == 401
            (pod,) = list_model_pods(kubectl, POOL)
            direct_client = client.connect_to_url(f"http://{pod['status']['podIP']}:{PORT}")
            assert direct_client.send(build_chat_request(model="second")).status == 403

            apply_service("sql", "corrupt", apiKeys=KEYS)
            wait_for_reason(kubectl, "sql", "RolledBack")
            assert send_chat("sql", "sql-key").text == second_response.text
            apply_service("sql", "first", apiKeys=KEYS)
            wait_for_reason(kubectl, "sql", "Serving")
            first_text = send_chat("sql", "sql-key").text
            kubectl("delete", "llm", "sql", "broken")
            results.wait_for_response_from("support")

        assert results.errors == []
        assert {response.text for response in results.responses} == {first_text}
        assert first_text != second_response.text
        assert list_containers() == containers
        kubectl("wait", "llmpool/small", "--for=jsonpath={.status.loaded}=support")
