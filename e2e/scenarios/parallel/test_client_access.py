"""Access to the demo's service through the shared gateway, the CLI and Prometheus.

The service runs real vLLM, and also acts as the hosted provider.
"""

import json
import re

import pytest
import yaml

from e2e.clients import build_chat_request
from e2e.install import GATEWAY_NAME, NAMESPACE, expose_playground, upgrade_chart
from e2e.pods.http_client import ClientRequest
from e2e.prometheus import start_prometheus
from llm_cli.chat_client import ChatClient
from llm_core.contracts.container import PORT
from tests.support.kubectl import Kubectl
from tests.support.llmservices import (
    build_small_service,
    inject_crash,
    list_model_pods,
    read_router_metric,
    wait_for_reason,
    wait_for_routers,
)
from tests.support.paths import CHART_DIRECTORY
from tests.support.shell import run_command, wait_for

NAME = "smollm"
KEYS = {"tenant": "tenant-secret", "provider": "provider-secret"}
GATEWAY_KEY = "gateway-secret"
GATEWAY_SELECTOR = "--selector=app.kubernetes.io/component=gateway"
HOSTED_MODEL = "hosted-model"
PROMPT = "What is the capital of France?"
LIST_MODELS_REQUEST = ClientRequest("/v1/models")
ANONYMOUS_SHARED_SPEC = {"router": {"shared": True, "replicas": 1}, "allowAnonymous": True}


@pytest.fixture(scope="module")
def service_url(shared_kubectl):
    """Deploy the service and return its URL."""
    shared_kubectl.apply_secret("keys", KEYS)
    shared_kubectl.apply(
        build_small_service(NAME, apiKeys={"secretName": "keys"}, router={"shared": True})
    )
    wait_for_reason(shared_kubectl, NAME, "Serving")
    return shared_kubectl.get("llm", NAME)["status"]["url"]


@pytest.fixture(scope="module")
def connect_to_gateway(cluster, shared_client, service_url):
    """Configure the gateway's keys and hosted model, and yield a function from key to client."""
    system_kubectl = Kubectl(cluster.build_command("kubectl"), NAMESPACE)
    entry = {"api_type": "openai", "model_name": NAME, "api_base": service_url}
    endpoints = json.dumps({HOSTED_MODEL: entry | {"api_key": KEYS["provider"]}})
    system_kubectl.apply_secret("endpoints", {"api_endpoints.json": endpoints})
    system_kubectl.apply_secret("keys", {"staff": GATEWAY_KEY})
    secrets = "--set=gateway.keysSecret={},gateway.endpointsSecret={}"
    upgrade_chart(cluster, "--reuse-values", secrets.format("keys", "endpoints"))
    # Helm returns once the new pod is ready, while the old one, which has no keys, still serves.
    wait_for(
        "the old gateway pod to exit",
        lambda: len(system_kubectl.list_objects("pods", GATEWAY_SELECTOR)) == 1,
    )
    yield lambda key=GATEWAY_KEY: shared_client.connect_to_url(
        f"http://{GATEWAY_NAME}.{NAMESPACE}:{PORT}", key
    )
    upgrade_chart(cluster, "--reuse-values", secrets.format("", ""))
    system_kubectl("delete", "secret", "endpoints", "keys")


def list_model_ids(service_client):
    return {model["id"] for model in service_client.send(LIST_MODELS_REQUEST).json_body["data"]}


def test_gateway_adds_and_removes_shared_services_alongside_hosted_model(
    shared_kubectl, kubectl, connect_to_gateway, apply_fake_service
):
    staff_client, tenant_client = connect_to_gateway(), connect_to_gateway(KEYS["tenant"])
    shared_model, added_model = f"{shared_kubectl.namespace}/{NAME}", f"{kubectl.namespace}/added"
    wait_for("both models", lambda: {HOSTED_MODEL, shared_model} <= list_model_ids(staff_client))
    assert added_model not in list_model_ids(staff_client)

    initial_count = read_router_metric(shared_kubectl, NAME, "requests_total", key="provider")
    assert "Paris" in staff_client.send(build_chat_request(PROMPT, model=HOSTED_MODEL)).text
    assert (
        read_router_metric(shared_kubectl, NAME, "requests_total", key="provider")
        == initial_count + 1
    )
    assert "Paris" in tenant_client.send(build_chat_request(PROMPT, model=shared_model)).text
    assert tenant_client.send(build_chat_request(model=HOSTED_MODEL)).status == 401
    assert staff_client.send(build_chat_request(model=shared_model)).status == 401, (
        "the gateway's own key must not authorize requests to a service"
    )

    apply_fake_service("added", {"MODEL_ID": "added"}, **ANONYMOUS_SHARED_SPEC)
    wait_for_reason(kubectl, "added", "Serving")
    wait_for("the model to be listed", lambda: added_model in list_model_ids(staff_client))
    response = staff_client.send(build_chat_request(model=added_model))
    assert (response.error, response.model) == (None, "added")

    kubectl("delete", "llm", "added")
    wait_for("the model to be unlisted", lambda: added_model not in list_model_ids(staff_client))
    assert staff_client.send(build_chat_request(model=added_model)).status == 404


def test_arena_vote_persists_across_gateway_pod_replacement(
    kubectl, system_kubectl, connect_to_gateway, apply_fake_service
):
    staff_client = connect_to_gateway()

    def call_arena(route, body=None):
        response = staff_client.send(ClientRequest(f"/playground/arena/{route}", body))
        assert response.status == 200, response.error
        return response.json_body

    def count_wins():
        return sum(rating["wins"] for rating in call_arena("leaderboard")["text"])

    apply_fake_service("opponent", **ANONYMOUS_SHARED_SPEC)
    wait_for_reason(kubectl, "opponent", "Serving")
    initial_count = count_wins()
    start_request = ClientRequest("/playground/arena/comparisons", {})
    comparison = wait_for(
        "a second model in the arena", lambda: staff_client.send(start_request).json_body
    )
    conversation = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4}
    for side in "ab":
        call_arena("chat", comparison | {"side": side, "conversation": conversation})
    call_arena("votes", comparison | {"winner": "a"})

    system_kubectl("delete", "pods", GATEWAY_SELECTOR)
    system_kubectl("rollout", "status", f"deployment/{GATEWAY_NAME}", "--timeout=3m")
    assert count_wins() == initial_count + 1


def test_exposed_gateway_is_reachable_on_host_loopback(cluster, connect_to_gateway):
    assert HOSTED_MODEL in ChatClient(expose_playground(cluster), GATEWAY_KEY).list_models()


def test_chat_command_reaches_service_through_kubeconfig(cluster, shared_kubectl, service_url):
    options = (
        f"--namespace={shared_kubectl.namespace}",
        f"--token={KEYS['tenant']}",
        "--temperature=0",
    )
    command = (*cluster.build_command("llmservice"), "chat", NAME, *options, "--max-tokens=16")
    assert "Paris" in run_command(*command, stdin=f"{PROMPT}\n")


def load_chart_file(name):
    return yaml.safe_load((CHART_DIRECTORY / "files" / name).read_text())


def list_dashboard_queries(namespace):
    """Return the dashboard's queries, with variables substituted as Grafana does."""
    dashboard = load_chart_file("dashboard.yaml")
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        if lookup := re.fullmatch(r"label_values\((.+), \w+\)", variable["query"]):
            queries.append(lookup[1])
    values = {"$namespace": namespace, "$service": NAME, "$__rate_interval": "1m"}
    return [re.sub(r"\$\w+", lambda name: values[name[0]], query) for query in queries]


def list_alert_selectors():
    """Yield a selector for each metric that an alert reads, requiring the labels it matches on."""
    for group in load_chart_file("alerts.yaml")["groups"]:
        for rule in group["rules"]:
            for name, matchers in re.findall(r"(llmservice_\w+)(\{.*?\})?", rule["expr"]):
                yield name + re.sub(r'[=!]~?=?".*?"', '!=""', matchers)


def test_prometheus_has_dashboard_data_and_alerts_on_failing_services(
    cluster, shared_kubectl, shared_client, service_url, kubectl, client, apply_fake_service
):
    kubectl.apply_secret("provider", {"key": KEYS["provider"]})
    hosted = {"modelName": NAME, "apiBase": service_url, "keySecretRef": {"name": "provider"}}
    fallback_router = {"replicas": 1, "fallback": {"hosted": hosted}}
    apply_fake_service("stopped", replicas=0, router=fallback_router, allowAnonymous=True)
    apply_fake_service("broken", router={"replicas": 1, "waitSeconds": 0})
    wait_for_routers(kubectl, "stopped")
    wait_for_reason(kubectl, "broken", "Serving")

    def get_active_alerts():
        active_series = prometheus.query(
            f'ALERTS{{service_namespace=~"{kubectl.namespace}|{shared_kubectl.namespace}"}}'
        )
        return {
            (series["metric"]["service"], series["metric"]["alertname"]) for series in active_series
        }

    with (
        start_prometheus(cluster, kubectl) as prometheus,
        shared_client.connect_to_service(NAME, KEYS["tenant"]).run_steady_load(client_count=1),
        client.connect_to_service("stopped").run_steady_load(client_count=1) as fallback_results,
        client.connect_to_service("broken").run_steady_load(client_count=1),
    ):
        for query in (*list_dashboard_queries(shared_kubectl.namespace), *list_alert_selectors()):
            wait_for(f"data for {query}", lambda query=query: prometheus.query(query))

        inject_crash(kubectl, *list_model_pods(kubectl, "broken"), "a shard cannot be read")
        expected = {
            ("stopped", "LLMServiceNotWaking"),
            ("broken", "LLMServiceUnavailable"),
            ("broken", "LLMServiceRouterErrors"),
            ("broken", "LLMServiceFailed"),
        }
        wait_for(f"the alerts {expected}", lambda: expected <= get_active_alerts())
        broken_client = client.connect_to_service("broken")
        wait_for(
            "the playground to show the crashed model as down",
            lambda: broken_client.send(ClientRequest("/playground/models")).json_body["models"][0][
                "is_down"
            ],
        )
        (group,) = prometheus.get("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        assert NAME not in {service for service, _ in get_active_alerts()}
    assert fallback_results.errors == []
    assert {
        response.headers["x-llmservice-fallback"] for response in fallback_results.responses
    } == {NAME}
