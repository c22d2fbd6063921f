"""Pools and pooled services on a real API server. The tests write the routers' reports."""

import pytest

from llm_core.contracts.model_pool import FilesPin, decode_descriptor
from llm_core.contracts.pool_routes import (
    LoadResult,
)
from llm_core.sizing.report import InspectionReport
from llm_operator.kube.accessors import (
    get_claim_names,
    get_condition,
    get_name,
    is_selected_by_service,
)
from llm_operator.manifests.tokens import ROUTER_TOKEN_ANNOTATION
from tests.operator import fake_kubelet
from tests.operator.fake_kubelet import finish_check
from tests.operator.fake_pool import POOL, deploy_pool
from tests.operator.fake_router import report_demand
from tests.support.llmservices import build_pooled_service, wait_for_reason
from tests.support.paths import REPOSITORY_ROOT
from tests.support.shell import SetupError, wait_for


def build_report(fingerprint):
    return InspectionReport(fits=True, reason="Fits", message="It fits.", fingerprint=fingerprint)


def list_generations(kubectl):
    deployments = kubectl.list_objects("deployments")
    return {get_name(item): item["metadata"]["generation"] for item in deployments}


def test_services_roll_out_and_back_without_changing_the_pools_pods(kubectl, run_llm):
    # A service may have its pool's name.
    kubectl.apply(build_pooled_service(POOL, POOL, "/models/v1", preflight=False))
    assert "only its own namespace" in wait_for_reason(kubectl, POOL, "PoolNotFound")
    pod, router = deploy_pool(kubectl)
    route = router.finish_trial(POOL)
    wait_for_reason(kubectl, POOL, "Serving")
    generations = list_generations(kubectl)
    assert len(generations) == 2
    assert decode_descriptor(route.serving.descriptor).directory == "models/v1"
    service = kubectl.get("service", POOL)
    assert service["spec"]["ports"][0]["targetPort"] == route.port
    assert is_selected_by_service(kubectl.get("pod", router.name), service)
    assert kubectl.get("pod", pod)["metadata"]["annotations"][ROUTER_TOKEN_ANNOTATION]

    kubectl.apply(build_pooled_service("sql", POOL, "sql", preflight=False))
    failed_route = router.finish_trial("sql", "/data/model/sql/model.safetensors is truncated")
    assert " /sql/model.safetensors is truncated" in wait_for_reason(kubectl, "sql", "LoadFailed")
    assert (failed_route.has_failed, failed_route.serving) == (True, None)
    assert failed_route.port != route.port

    kubectl.patch("llm", POOL, {"spec": {"model": {"path": "/models/v2"}}})
    assert router.finish_trial(POOL, "out of memory").serving == route.serving
    assert "out of memory" in wait_for_reason(kubectl, POOL, "RolledBack")
    status = kubectl.get("llm", POOL)["status"]
    assert (status["model"], status["desiredModel"]) == ("v1", "v2")

    kubectl.patch("llm", POOL, {"spec": {"model": {"path": "/models/v3"}}})
    new_route = router.finish_trial(POOL)
    wait_for_reason(kubectl, POOL, "Serving")
    assert decode_descriptor(new_route.serving.descriptor).directory == "models/v3"
    assert new_route.port == route.port

    kubectl("delete", "llm", "sql")
    expected_row = [POOL, "CPU", "1", "Ready", "1", POOL]
    wait_for(
        "the pool's columns",
        lambda: kubectl("get", "llmpool", "--no-headers").split()[:-1] == expected_row,
    )
    assert f"Loaded on: {pod}" in " ".join(run_llm("status", POOL).split())
    assert run_llm("status", f"pool/{POOL}").split()[-2:] == [pod, POOL]
    assert "SERVICES" in run_llm("status")
    assert list_generations(kubectl) == generations
    with pytest.raises(SetupError, match="pool cannot be added, changed or removed"):
        kubectl.patch("llm", POOL, {"spec": {"pool": "other"}})


def test_preflight_pins_files_and_wrong_secret_fails_closed(kubectl):
    _, router = deploy_pool(kubectl, env=[{"name": "MAX_LOADED_MODELS", "value": "1"}])
    kubectl.apply(build_pooled_service("chat", POOL, "chat"))
    finish_check(kubectl, build_report("aa"))
    route = router.finish_trial("chat")
    wait_for_reason(kubectl, "chat", "Serving")
    assert decode_descriptor(route.serving.descriptor).pins == (FilesPin(("chat",), "aa"),)
    wait_for("the Job's deletion", lambda: not kubectl.list_objects("jobs"))

    mismatch = "the model files changed: their fingerprint is bb, and this version was checked"
    router.report("chat", route, LoadResult(route.serving.version, mismatch))
    finish_check(kubectl, build_report("bb"))
    route = router.finish_trial("chat")
    wait_for_reason(kubectl, "chat", "Serving")
    assert decode_descriptor(route.serving.descriptor).pins[0].fingerprint == "bb"

    limits = {"keys": [{"name": "typo", "requestsPerMinute": 1}]}
    kubectl.patch("llm", "chat", {"spec": {"router": {"limits": limits}}})
    route = router.wait_for_route("chat", lambda route: route.key_limits)
    router.report("chat", route, unknown_key_names=("typo",))
    condition = wait_for(
        "the condition", lambda: get_condition(kubectl.get("llm", "chat"), "KeyLimitsIgnored")
    )
    assert "no effect for typo" in condition["message"]

    kubectl.patch("llm", "chat", {"spec": {"apiKeys": {"secretName": "other"}}})
    message = wait_for_reason(kubectl, "chat", "InvalidSpec")
    assert "set it to a10-keys, and add each key to that Secret as chat.OWNER" in message
    assert router.wait_for_route("chat", lambda route: route.requires_api_key).serving
    kubectl.patch("llm", "chat", {"spec": {"env": [{"name": "TP", "value": "2"}]}})
    wait_for_reason(kubectl, "chat", "InvalidSpec", message_contains="TP cannot be set with pool")


def test_pool_autoscales_on_its_routers_demand(kubectl):
    _, router = deploy_pool(kubectl, autoscaling={"maxReplicas": 3, "targetConcurrency": 4})
    (lease,) = kubectl.list_objects("leases")
    report_demand(kubectl, router.name, 12, lease_name=get_name(lease))
    wait_for("3 pods", lambda: len(fake_kubelet.list_pods(kubectl)) == 3)
    wait_for(
        "3 replicas in the status",
        lambda: kubectl.get("llmpool", POOL)["status"]["autoscaling"]["replicas"] == 3,
    )


def test_example_shares_one_volume_between_the_pool_and_its_preflight_jobs(installation):
    kubectl = installation.kubectl.create_namespace()
    kubectl("apply", f"--filename={REPOSITORY_ROOT / 'examples/pool.yaml'}")
    try:
        wait_for("both Jobs", lambda: len(kubectl.list_objects("jobs")) == 2)
        (claim,) = wait_for("the claim", lambda: kubectl.list_objects("pvc"))
        for job in kubectl.list_objects("jobs"):
            assert get_claim_names(job["spec"]["template"]) == {get_name(claim)}
            assert "--count=1" in job["spec"]["template"]["spec"]["containers"][0]["args"]
    finally:
        kubectl("delete", "llm,llmpool", "--all", "--wait=false")
