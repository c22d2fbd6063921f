"""The control plane runs no router, so the tests write routers' status and demand records."""

from datetime import UTC, datetime, timedelta

from llm_core.contracts.router_contract import DemandRecord, get_demand_annotation_key
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.manifests.metadata import get_router_name
from llm_operator.manifests.network import selects_router_pods
from tests.operator.fake_kubelet import (
    build_minimal_service,
    report_pod_status,
    start_pod,
    wait_for_new_pod,
)
from tests.operator.manifest_builders import SERVICE_NAME
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

ROUTER_NAME = get_router_name(ObjectMeta(name=SERVICE_NAME))


def build_routed_service(**spec):
    return build_minimal_service(**{"router": {"replicas": 1}, **spec})


def start_router(kubectl):
    pod = wait_for_new_pod(kubectl, "router")
    report_pod_status(kubectl, pod, ready=True)
    return pod


def deploy_routed_service(kubectl, *, scheduled=False, **spec):
    """Bring a service to Ready, and return the names of its model pod and its router pod."""
    kubectl.apply(build_routed_service(**spec))
    pods = start_pod(kubectl, scheduled=scheduled), start_router(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    return pods


def is_routed(kubectl):
    return selects_router_pods(kubectl.get("service", SERVICE_NAME))


def report_demand(kubectl, router, request_count, *, seconds_ago=0, lease_name=ROUTER_NAME):
    demand = DemandRecord(request_count, datetime.now(UTC) - timedelta(seconds=seconds_ago))
    record = f"{get_demand_annotation_key(router)}={demand.to_json()}"
    kubectl("annotate", "--overwrite", "lease", lease_name, record)


def wait_for_replica_count(kubectl, replica_count):
    wait_for(
        f"{replica_count} replicas",
        lambda: kubectl.get("deployment", SERVICE_NAME)["spec"]["replicas"] == replica_count,
    )
