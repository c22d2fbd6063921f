"""History, rollback, Events and health checks, through the life of a service and of a pool."""

import pytest
import yaml

from tests.operator.fake_kubelet import (
    build_minimal_service,
    list_pod_names,
    report_crash,
    start_pod,
    wait_for_new_pod,
)
from tests.operator.health_checks import (
    DEGRADED,
    HEALTHY,
    PROGRESSING,
    assess_health,
    run_argo_cd_check,
)
from tests.operator.integration.test_pools import POOL, deploy_pool
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_status, list_event_reasons, wait_for_reconcile
from tests.support.llmservices import build_pooled_service, list_events, wait_for_reason
from tests.support.paths import REPOSITORY_ROOT
from tests.support.shell import wait_for


@pytest.fixture
def get_health(kubectl):
    """A function that waits for a reason, and returns the health of the live resource."""

    def get_health(reason, name=SERVICE_NAME):
        wait_for_reason(kubectl, name, reason)
        kind = "llmpool" if name.startswith("pool/") else "llm"
        return assess_health(kubectl.get(kind, name.removeprefix("pool/")))

    return get_health


def list_revisions(resource):
    return [record["revision"] for record in resource["status"]["history"]]


def test_service_reports_and_undoes_its_rollouts(installation, kubectl, run_llm, get_health):
    def get_service():
        return kubectl.get("llm", SERVICE_NAME)

    def complete_rollout():
        pod = start_pod(kubectl)
        assert get_health("Serving") == HEALTHY
        return pod

    installation.stop_operator()
    kubectl.apply(build_minimal_service(args=["--model-id=first"]))
    assert assess_health(get_service()) == PROGRESSING
    first_spec = get_service()["spec"]
    installation.start_operator()
    assert get_health("Unschedulable") == PROGRESSING
    complete_rollout()
    assert "no earlier revision" in run_llm("rollback", SERVICE_NAME, exit_code=1)

    second_manifest = build_minimal_service(env=[{"name": "SEED", "value": "2"}])
    kubectl.apply(second_manifest)
    second_pod, second_spec = complete_rollout(), get_service()["spec"]
    rows = [line.split(maxsplit=4) for line in run_llm("history", SERVICE_NAME).splitlines()[1:]]
    assert [row[0] for row in rows] == ["1", "2"]
    assert rows[1][4] == "args, env.SEED"

    kubectl.apply(build_minimal_service(args=["--model-id=bad"]))
    bad_pod = wait_for_new_pod(kubectl)
    report_crash(kubectl, bad_pod, "the tokenizer is damaged")
    assert get_health("Crashed") == DEGRADED
    report_crash(kubectl, bad_pod, "the tokenizer is damaged", crash_count=3)
    assert get_health("RolledBack") == DEGRADED
    assert "the tokenizer is damaged" in run_argo_cd_check(get_service())["message"]

    # The failed version is no revision, so the previous one is the one that serves.
    installation.stop_operator()
    assert "will return to revision 2" in run_llm("rollback", SERVICE_NAME)
    assert assess_health(get_service()) == PROGRESSING  # the status is of an earlier generation
    installation.start_operator()
    assert get_health("Serving") == HEALTHY
    assert (list_pod_names(kubectl), list_revisions(get_service())) == ([second_pod], [1, 2])

    run_llm("rollback", SERVICE_NAME)
    complete_rollout()
    assert (get_service()["spec"], list_revisions(get_service())) == (first_spec, [1, 2, 3])
    assert get_status(kubectl)["history"][2]["version"] == rows[0][2]

    kubectl.apply(second_manifest)  # as a sync does; it omits the restored args
    assert get_service()["spec"] == second_spec
    complete_rollout()

    for _ in range(2):
        kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=0")
        assert get_health("ScaledToZero") == HEALTHY
        wait_for("the pod's deletion", lambda: not list_pod_names(kubectl))
        kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=1")
        complete_rollout()

    wait_for_reconcile(kubectl)
    reasons = list_event_reasons(kubectl)
    expected_counts = {
        "RolloutStarted": 5,
        "RolloutCompleted": 4,
        "RolloutReverted": 1,
        "ScaledDown": 2,
        "ScaledUp": 2,
        "Ready": 7,
        "NotReady": 6,
    }
    assert {reason: reasons.count(reason) for reason in expected_counts} == expected_counts
    assert {event["type"] for event in list_events(kubectl, SERVICE_NAME, "Ready")} == {"Normal"}


def test_pooled_service_and_its_pool_roll_back(kubectl, run_llm, get_health):
    def apply_model(path):
        kubectl.apply(build_pooled_service("chat", POOL, path, preflight=False))

    def get_serving_path():
        return kubectl.get("llm", "chat")["status"]["readyModel"]["path"]

    pool_name = f"pool/{POOL}"
    apply_model("v1")
    assert get_health("PoolNotFound", "chat") == PROGRESSING
    _, router = deploy_pool(kubectl)
    assert get_health("Serving", pool_name) == HEALTHY
    for path in ("v1", "v2", "v3"):
        apply_model(path)
        router.finish_trial("chat")
        assert get_health("Serving", "chat") == HEALTHY
    apply_model("bad")
    router.finish_trial("chat", "out of memory")
    assert get_health("RolledBack", "chat") == DEGRADED

    run_llm("rollback", "chat", "--to-revision=1")
    router.finish_trial("chat")
    wait_for_reason(kubectl, "chat", "Serving")
    assert get_serving_path() == "v1"
    record = yaml.safe_load(run_llm("history", "chat", "--revision=4"))
    assert record["spec"]["model"] == {"path": "v1"}
    assert len(list_events(kubectl, "chat", "RolloutCompleted")) == 4

    pool_spec = kubectl.get("llmpool", POOL)["spec"]
    kubectl.patch("llmpool", POOL, {"spec": {"env": [{"name": "SEED", "value": "2"}]}})
    assert get_health("Unschedulable", pool_name) == PROGRESSING
    report_crash(kubectl, wait_for_new_pod(kubectl), "no device", crash_count=3)
    assert get_health("RolledBack", pool_name) == DEGRADED
    run_llm("rollback", pool_name)
    assert get_health("Serving", pool_name) == HEALTHY
    assert kubectl.get("llmpool", POOL)["spec"] == pool_spec

    kubectl("scale", f"llmpool/{POOL}", "--replicas=0")
    assert get_health("ScaledToZero", pool_name) == HEALTHY
    (event,) = kubectl.list_objects("events", "--field-selector=reason=ScaledDown")
    assert event["involvedObject"]["kind"] == "LLMPool"


def test_argo_cd_patch_adds_both_checks_to_the_config_map(kubectl):
    kubectl("create", "configmap", "argocd-cm", "--from-literal=url=kept")
    patch_file = REPOSITORY_ROOT / "gitops/argocd-cm.yaml"
    kubectl("patch", "configmap", "argocd-cm", "--type=merge", f"--patch-file={patch_file}")
    expected = yaml.safe_load(patch_file.read_text())["data"] | {"url": "kept"}
    assert kubectl.get("configmap", "argocd-cm")["data"] == expected
