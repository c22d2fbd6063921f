"""The gateway's watches and its Lease, on a real API server with minimal RBAC permissions.

These tests are here to share the control plane. They connect to no discovered address.
"""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace

import pytest

from llm_core.contracts import router_contract
from llm_gateway.discovery import watch
from llm_gateway.discovery.endpoints import create_replica_watcher
from llm_gateway.discovery.kube_client import InClusterClient, ServiceAccount
from llm_gateway.discovery.shared_services import create_shared_service_watcher
from llm_gateway.upstream.pool import TenantEndpoint
from tests.support.gateway import GatewayProcess, wait_until

RBAC = "rbac.authorization.k8s.io"
LEASE = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "main"}}
RULES = [
    {
        "apiGroups": ["discovery.k8s.io"],
        "resources": ["endpointslices"],
        "verbs": ["list", "watch"],
    },
    {"apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"]},
    {
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "resourceNames": ["main"],
        "verbs": ["patch"],
    },
]


@pytest.fixture
def pod(_control_plane, tmp_path):
    """The service account files and environment that the kubelet would give a pod."""
    kubectl, plane = _control_plane.kubectl.create_namespace(), _control_plane.control_plane
    role = {"apiVersion": f"{RBAC}/v1", "kind": "Role", "metadata": {"name": "router"}}
    kubectl.apply(role | {"rules": RULES})
    kubectl("create", "serviceaccount", "router")
    subject = f"--serviceaccount={kubectl.namespace}:router"
    kubectl("create", "rolebinding", "router", "--role=router", subject)
    (tmp_path / "token").write_text(kubectl("create", "token", "router"))
    (tmp_path / "namespace").write_text(kubectl.namespace)
    shutil.copy(plane.ca_certificate, tmp_path / "ca.crt")
    environ = {"KUBERNETES_SERVICE_HOST": plane.address, "KUBERNETES_SERVICE_PORT": str(plane.port)}
    return SimpleNamespace(kubectl=kubectl, plane=plane, directory=tmp_path, environ=environ)


@contextlib.asynccontextmanager
async def run_watcher(pod, create_watcher, name):
    updates = []
    async with InClusterClient(ServiceAccount.from_pod(pod.directory, pod.environ)) as api:
        watch_task = asyncio.create_task(create_watcher(api, name, updates.append).run())
        await wait_until(lambda: updates)
        yield updates
        watch_task.cancel()


def build_endpoint_slice(name, family, *endpoints, service="pods"):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": family,
        "ports": [
            {"name": "public", "port": 8502},
            {"name": router_contract.PORT_NAME, "port": 8501},
        ],
        "endpoints": list(endpoints),
    }


def build_endpoint(name, address, **conditions):
    reference = {"kind": "Pod", "name": name}
    return {"addresses": [address], "conditions": conditions, "targetRef": reference}


async def test_replica_watcher_reports_ready_pods_across_api_restart_and_token_rotation(
    pod, monkeypatch
):
    monkeypatch.setattr(watch, "_PAGE_SIZE", 1)
    kubectl = pod.kubectl
    dual_stack = build_endpoint("both", "192.0.2.1", ready=True)
    unready = build_endpoint("unready", "192.0.2.2", ready=False)
    terminating = build_endpoint("leaving", "192.0.2.3", ready=True, serving=True, terminating=True)
    ipv6_endpoints = build_endpoint("both", "2001:db8::1"), build_endpoint("six", "2001:db8::4")
    kubectl.apply(build_endpoint_slice("four", "IPv4", dual_stack, unready, terminating))
    kubectl.apply(build_endpoint_slice("a-six", "IPv6", *ipv6_endpoints))
    kubectl.apply(build_endpoint_slice("empty", "IPv4"))
    kubectl.apply(
        build_endpoint_slice("others", "IPv4", build_endpoint("x", "192.0.2.9"), service="others")
    )
    async with run_watcher(pod, create_replica_watcher, "pods") as updates:
        assert updates[0] == ["http://192.0.2.1:8501", "http://[2001:db8::4]:8501"]
        kubectl("delete", "endpointslice", "a-six")
        await wait_until(lambda: updates[-1] == ["http://192.0.2.1:8501"])

        # Deleting the service account invalidates the old token.
        kubectl("delete", "serviceaccount", "router")
        kubectl("create", "serviceaccount", "router")
        (pod.directory / "token").write_text(kubectl("create", "token", "router"))
        await asyncio.to_thread(pod.plane.restart_api_server)
        kubectl.apply(build_endpoint_slice("four", "IPv4", build_endpoint("new", "192.0.2.5")))
        await wait_until(lambda: updates[-1] == ["http://192.0.2.5:8501"])
        assert all(updates)


async def test_shared_service_watcher_reports_labelled_services_with_selector_and_cluster_ip(
    pod, monkeypatch
):
    monkeypatch.setattr(watch, "_WATCH_TIMEOUT_SECONDS", 1)  # so that watches expire and resume
    kubectl, valid_spec = pod.kubectl, {"selector": {"a": "b"}, "ports": [{"port": 8501}]}

    def apply_service(name, labels, spec):
        metadata = {"name": name, "labels": labels}
        kubectl.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})

    async with run_watcher(pod, create_shared_service_watcher, kubectl.namespace) as updates:
        apply_service("private", {}, valid_spec)
        external = {"type": "ExternalName", "externalName": "elsewhere.invalid"}
        for name, spec in [("a", external), ("b", {"clusterIP": "None"}), ("c", {"selector": {}})]:
            apply_service(name, router_contract.SHARED_LABEL, valid_spec | spec)
        apply_service(
            "main",
            router_contract.SHARED_LABEL | router_contract.REQUIRES_API_KEY_LABEL,
            valid_spec,
        )
        await wait_until(lambda: updates[-1])
        url = f"http://{kubectl.get('service', 'main')['spec']['clusterIP']}:8501"
        assert updates[-1] == {
            f"{kubectl.namespace}/main": TenantEndpoint(url, requires_api_key=True)
        }
        apply_service("main", {}, valid_spec)
        await wait_until(lambda: not updates[-1])


async def test_routers_write_separate_demand_records_in_one_lease(pod):
    pod.kubectl.apply(LEASE)
    flags = "--router-for=main", "--pods-service=pods", "--lease=main"

    def create_router(name):
        environ = pod.environ | {"POD_NAME": name}
        return GatewayProcess(*flags, f"--service-account-dir={pod.directory}", environ=environ)

    def get_request_counts():
        annotations = pod.kubectl.get("lease", "main")["metadata"].get("annotations", {})
        return {
            name: record.requests
            for name, record in router_contract.parse_demand_records(annotations).items()
        }

    async def wait_for_request_counts(expected):
        async def has_expected_counts():
            return await asyncio.to_thread(get_request_counts) == expected

        await wait_until(has_expected_counts)

    longest_name = "r" * 63
    async with create_router(longest_name) as first, create_router("second") as second:
        await asyncio.gather(first.wait_until_ready(), second.wait_until_ready())
        assert get_request_counts() == {}
        request_tasks = [asyncio.create_task(router.post_chat()) for router in (first, second)]
        await wait_for_request_counts({longest_name: 1, "second": 1})
        for task in request_tasks:
            task.cancel()
        first.process.terminate()
        second.process.terminate()
        await asyncio.gather(first.process.wait(), second.process.wait())
        assert get_request_counts() == {longest_name: 0, "second": 0}
