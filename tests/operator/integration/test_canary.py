"""Canaries with the real Deployment controller and scheduler."""

import asyncio
import json
import shutil
import sys
from collections import Counter

import pytest

from llm_core.contracts.canary import (
    CANARY_REPORT_PREFIX,
    VERSION_HEADER,
    CanaryReport,
    VersionStatistics,
    parse_canary_route,
)
from llm_core.contracts.pool_routes import LoadResult
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.kube.accessors import get_name, is_selected_by_service
from llm_operator.manifests.metadata import get_canary_service_name
from tests.operator import loopback_router
from tests.operator.fake_kubelet import (
    add_node,
    finish_draining,
    list_pod_names,
    list_pods,
    start_pod,
)
from tests.operator.fake_pool import POOL, deploy_pool
from tests.operator.fake_router import (
    ROUTER_NAME,
    build_routed_service,
    deploy_routed_service,
    start_router,
)
from tests.operator.health_checks import SUSPENDED, assess_health
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_status
from tests.support import gateway
from tests.support.gateway import FakeBackend, GatewayProcess, respond_with_error
from tests.support.llmservices import build_pooled_service, wait_for_reason
from tests.support.shell import SetupError, wait_for

CANARY_NAME = get_canary_service_name(ObjectMeta(name=SERVICE_NAME))
ROLLOUT = {"canary": {"steps": [{"weight": 10, "pauseSeconds": 1}, {"weight": 50}]}}
PAUSED_ROLLOUT = {"canary": {"steps": [{"weight": 50}]}}
FAILING = VersionStatistics(100), VersionStatistics(30, errors=30)


@pytest.fixture
def create_real_router(installation, kubectl, tmp_path):
    """A function that creates a router with a router pod's discovery flags and service account.

    Until a test gives the model's pods addresses, it connects only to the API server.
    """

    def create_router(pod_name):
        plane = installation.control_plane
        (tmp_path / "token").write_text(kubectl("create", "token", ROUTER_NAME))
        (tmp_path / "namespace").write_text(kubectl.namespace)
        shutil.copy(plane.ca_certificate, tmp_path / "ca.crt")
        args = kubectl.get("pod", pod_name)["spec"]["containers"][0]["args"]
        flags = [arg for arg in args if arg.startswith(("--router-", "--pods-", "--canary-"))]
        environ = {
            "KUBERNETES_SERVICE_HOST": plane.address,
            "KUBERNETES_SERVICE_PORT": str(plane.port),
            "POD_NAME": pod_name,
        }
        return GatewayProcess(*flags, f"--service-account-dir={tmp_path}", environ=environ)

    return create_router


def report_statistics(kubectl, router, weight, *statistics):
    """Wait for a route with `weight`, and acknowledge it."""

    def find_route():
        metadata = kubectl.get("service", CANARY_NAME).get("metadata", {})
        route = parse_canary_route(metadata.get("annotations", {}))
        return route and route.weight == weight and route

    route = wait_for(f"weight {weight}", find_route)
    report = CanaryReport(route.digest, route.analysis_id, *statistics).to_json()
    kubectl(
        "annotate", "--overwrite", "lease", ROUTER_NAME, f"{CANARY_REPORT_PREFIX}{router}={report}"
    )


def finish_next_drain(kubectl, pods):
    """Remove the one of `pods` that the operator stops, and return the others."""
    (stopped,) = wait_for("a pod to stop", lambda: set(pods) - set(list_pod_names(kubectl)))
    finish_draining(kubectl, stopped)
    return set(pods) - {stopped}


async def test_canary_without_spare_gpu_survives_restart_and_is_promoted(
    installation, kubectl, run_llm, create_real_router
):
    spec = {"gpu": {"type": "A10", "count": 1}, "replicas": 2, "rollout": ROLLOUT}
    add_node(kubectl, gpus=2, product="NVIDIA-A10")
    kubectl.apply(build_routed_service(**spec))
    old_pods = [start_pod(kubectl, scheduled=True) for _ in range(2)]
    router = start_router(kubectl)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    assert "no canary in progress" in run_llm("promote", SERVICE_NAME, exit_code=1)

    def roll_out():
        manifest = build_routed_service(args=["--seed=2"], **spec)
        kubectl.apply(manifest)
        (stable_pod,) = finish_next_drain(kubectl, old_pods)
        canary_pod = start_pod(kubectl, scheduled=True)
        wait_for_reason(kubectl, SERVICE_NAME, "CanaryPaused", message_contains="gets 50%")
        assert assess_health(kubectl.get("llm", SERVICE_NAME)) == SUSPENDED
        service = kubectl.get("service", CANARY_NAME)
        selected = [pod for pod in list_pods(kubectl) if is_selected_by_service(pod, service)]
        assert [*map(get_name, selected)] == [canary_pod]
        _, canary = get_status(kubectl)["versions"]
        assert f"Canary {canary['version']} {canary['model']} 50% 1 0 0" in " ".join(
            run_llm("status", SERVICE_NAME).split()
        )

        installation.stop_operator()
        generation = kubectl.get("llm", SERVICE_NAME)["metadata"]["generation"]
        assert "all requests" in run_llm("promote", SERVICE_NAME)
        kubectl.apply(manifest)  # as a GitOps tool would
        assert kubectl.get("llm", SERVICE_NAME)["metadata"]["generation"] == generation
        installation.start_operator()
        assert finish_next_drain(kubectl, [stable_pod, canary_pod]) == {canary_pod}
        new_pod = start_pod(kubectl, scheduled=True)
        assert finish_next_drain(kubectl, [canary_pod, new_pod]) == {new_pod}
        start_pod(kubectl, scheduled=True)
        wait_for_reason(kubectl, SERVICE_NAME, "Serving")
        assert get_status(kubectl)["rollout"]["readyVersion"] == canary["version"]
        assert not kubectl.get("deployment", CANARY_NAME)
        wait_for("the route's deletion", lambda: not kubectl.get("service", CANARY_NAME))

    async with create_real_router(router):
        await asyncio.to_thread(roll_out)


def test_failing_canary_is_rolled_back_and_keeps_its_route_until_it_drains(kubectl):
    add_node(kubectl, gpus=0)
    stable_pod, router = deploy_routed_service(kubectl, scheduled=True, rollout=PAUSED_ROLLOUT)
    kubectl.patch("llm", SERVICE_NAME, {"spec": {"args": ["--seed=2"]}})
    report_statistics(kubectl, router, 0)
    canary_pod = start_pod(kubectl, scheduled=True)
    report_statistics(kubectl, router, 50, *FAILING)
    assert "failed 30 of 30 requests" in wait_for_reason(kubectl, SERVICE_NAME, "RolledBack")
    report_statistics(kubectl, router, 0)
    finish_draining(kubectl, canary_pod)
    wait_for("the route's deletion", lambda: not kubectl.get("service", CANARY_NAME))
    assert list_pod_names(kubectl) == [stable_pod]


async def test_real_router_splits_requests_and_its_report_rolls_a_failing_canary_back(
    kubectl, create_real_router, monkeypatch
):
    def assign_address(pod, host_number):
        status = {"podIP": f"192.0.2.{host_number}", "podIPs": [{"ip": f"192.0.2.{host_number}"}]}
        patch = json.dumps({"status": status})
        kubectl("patch", "pod", pod, "--subresource=status", f"--patch={patch}")

    def start_canary():
        kubectl.patch("llm", SERVICE_NAME, {"spec": {"args": ["--seed=2"]}})
        pod = start_pod(kubectl, scheduled=True)
        assign_address(pod, 2)
        wait_for_reason(kubectl, SERVICE_NAME, "CanaryPaused", message_contains="gets 50%")
        return pod, [item["version"] for item in get_status(kubectl)["versions"]]

    async def count_versions():
        responses = [await router.post_chat(str(index)) for index in range(100)]
        assert {response.status for response in responses} == {200}
        return Counter(response.headers[VERSION_HEADER] for response in responses)

    add_node(kubectl, gpus=0)
    stable_pod, router_pod = deploy_routed_service(kubectl, scheduled=True, rollout=PAUSED_ROLLOUT)
    assign_address(stable_pod, 1)
    async with FakeBackend() as stable, FakeBackend("127.0.0.2", stable.port) as canary:
        monkeypatch.setenv("POD_PORT", str(stable.port))
        command = [sys.executable, "-P", loopback_router.__file__, "gateway"]
        monkeypatch.setattr(gateway, "GATEWAY_COMMAND", command)
        async with create_real_router(router_pod) as router:
            canary_pod, (old, new) = await asyncio.to_thread(start_canary)
            await router.wait_for_metric("replicas_ready", 2)
            await router.wait_for_metric("version_weight", 50, version=new)
            counts = await count_versions()
            assert counts == {old: len(stable.bodies), new: len(canary.bodies)}
            assert 25 <= counts[new] <= 75

            canary.handler = respond_with_error(500)
            assert await count_versions() == {old: 100}
            message = await asyncio.to_thread(wait_for_reason, kubectl, SERVICE_NAME, "RolledBack")
            assert "The canary failed" in message
            await asyncio.to_thread(finish_draining, kubectl, canary_pod)
            await router.wait_for_metric("version_weight", 0)  # the route is deleted
            assert await router.get_chat_status() == 200


def test_pooled_canary_reacts_to_statistics_alone_and_a_pool_has_none(kubectl):
    _, router = deploy_pool(kubectl)
    kubectl.apply(build_pooled_service("chat", POOL, "v1", preflight=False, rollout=PAUSED_ROLLOUT))
    router.finish_trial("chat")
    kubectl.patch("llm", "chat", {"spec": {"model": {"path": "v2"}}})
    route = router.wait_for_route("chat", lambda route: route.candidate)
    trial = LoadResult(route.candidate.version)
    router.report("chat", route, trial)
    route = router.wait_for_route("chat", lambda route: route.canary and route.canary.weight)
    for statistics, reason in (((), "CanaryPaused"), (FAILING, "RolledBack")):
        report = CanaryReport(route.canary.digest, route.canary.analysis_id, *statistics)
        router.report("chat", route, trial, canary=report)
        wait_for_reason(kubectl, "chat", reason)
    assert router.wait_for_route("chat", lambda route: not route.canary).serving == route.serving

    with pytest.raises(SetupError, match=r"set rollout\.canary on each LLMService"):
        kubectl.patch("llmpool", POOL, {"spec": {"rollout": PAUSED_ROLLOUT}})
