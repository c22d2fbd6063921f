"""An HTTPRoute on a real API server, with Traefik as the Gateway controller."""

import pytest

from tests.operator.fake_kubelet import deploy_service, list_pod_names
from tests.operator.health_checks import DEGRADED, HEALTHY, PROGRESSING, assess_health
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_conditions, wait_for_reconcile
from tests.support.binaries import ensure_binary
from tests.support.control_plane import reserve_free_port
from tests.support.gateway_api import (
    CRD_NAMES,
    GATEWAY_NAME,
    build_traefik_flags,
    create_gateway,
    install_gateway_api,
    wait_for_route_reason,
)
from tests.support.llmservices import build_pooled_service, list_events
from tests.support.shell import wait_for

HOSTNAME = "llm.example"
HTTP_ROUTE = {"parentRefs": [{"name": GATEWAY_NAME}], "hostnames": [HOSTNAME]}
HEALTH_BY_REASON = {
    "GatewayApiMissing": DEGRADED,
    "RoutePending": PROGRESSING,
    "Accepted": HEALTHY,
    "RouteRejected": DEGRADED,
}


@pytest.fixture
def start_traefik(installation, kubectl):
    """A function that starts Traefik and creates its Gateway."""

    def start():
        port = reserve_free_port()
        create_gateway(kubectl, port, HOSTNAME)
        installation.daemons.start(
            "traefik",
            "env",
            "--unset=KUBERNETES_SERVICE_HOST",
            f"KUBECONFIG={installation.control_plane.kubeconfig}",
            ensure_binary("traefik"),
            *build_traefik_flags(f"127.0.0.1:{port}", kubectl.namespace),
        )

    yield start
    installation.daemons.stop("traefik")
    kubectl("delete", "crd", *CRD_NAMES, "--ignore-not-found")


def patch_route(kubectl, fields):
    kubectl.patch("llm", SERVICE_NAME, {"spec": {"httpRoute": fields}})


def test_route_follows_the_crds_the_spec_and_the_controller(
    installation, kubectl, start_traefik, run_llm
):
    def count_route_requests():
        return (installation.directory / "audit.log").read_text().count('"resource":"httproutes"')

    def wait_for_reason(reason, name=SERVICE_NAME):
        message = wait_for_route_reason(kubectl, name, reason)
        if name == SERVICE_NAME:
            assert assess_health(kubectl.get("llm", name)) == HEALTH_BY_REASON[reason]
        return message

    pod = deploy_service(kubectl, allowAnonymous=True)
    request_count = count_route_requests()
    wait_for_reconcile(kubectl)
    assert count_route_requests() == request_count > 0  # the leader probed when it started

    patch_route(kubectl, HTTP_ROUTE)
    kubectl.apply(
        build_pooled_service(
            "pooled", "a10", "chat", allowAnonymous=True, httpRoute=HTTP_ROUTE | {"path": "/pooled"}
        )
    )
    for name in (SERVICE_NAME, "pooled"):
        assert "Install the Gateway API's CRDs" in wait_for_reason("GatewayApiMissing", name)
    assert get_conditions(kubectl)["Ready"] == "True"
    assert "httproutes" not in installation.daemons.get_log_path("operator").read_text()

    install_gateway_api(kubectl)
    assert f"Gateway {kubectl.namespace}/{GATEWAY_NAME}" in wait_for_reason("RoutePending")
    start_traefik()
    for name in (SERVICE_NAME, "pooled"):
        wait_for_reason("Accepted", name)

    # Neither the API server's defaults nor the controller's status count as drift.
    wait_for_reconcile(kubectl)
    writes = installation.list_audited_writes(kubectl.namespace)
    wait_for_reconcile(kubectl)
    new_writes = installation.list_audited_writes(kubectl.namespace)[len(writes) :]
    assert new_writes == [("patch", "llmservices")] * 2

    patch_route(kubectl, {"hostnames": ["other.example"]})
    message = wait_for_reason("RouteRejected")
    assert "NoMatchingListenerHostname" in message
    assert message in run_llm("status", SERVICE_NAME)
    assert [event["type"] for event in list_events(kubectl, SERVICE_NAME, "RouteRejected")] == [
        "Warning"
    ]

    kubectl("delete", "httproute", "pooled")
    wait_for("the route's recreation", lambda: kubectl.get("httproute", "pooled"))

    installation.stop_operator()  # no service asks the next leader for this route
    kubectl("delete", "llm", "pooled")
    patch_route(kubectl, None)
    installation.start_operator()
    wait_for("the route's deletion", lambda: not kubectl.get("httproute", SERVICE_NAME))
    assert "RouteAccepted" not in get_conditions(kubectl)

    patch_route(kubectl, HTTP_ROUTE)
    wait_for_reason("Accepted")
    kubectl("delete", "crd", *CRD_NAMES)
    wait_for_reason("GatewayApiMissing")
    assert list_pod_names(kubectl) == [pod]
