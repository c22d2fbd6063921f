"""Preflight on a real API server, and the `status` and `restart` subcommands."""

import pytest

from llm_core.sizing.report import InspectionReport
from llm_operator.kube.kinds import PERSISTENT_VOLUME_CLAIM, POD
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION
from tests.operator import fake_kubelet
from tests.operator.fake_kubelet import finish_check
from tests.operator.manifest_builders import (
    SERVICE_NAME,
    build_llm_service,
    build_model_objects,
    get_container,
    get_pod_spec,
)
from tests.operator.status_helpers import get_conditions, list_event_reasons
from tests.support.llmservices import wait_for_reason
from tests.support.shell import SetupError, wait_for

FITS = InspectionReport(
    fits=True,
    reason="Fits",
    message="It fits.",
    architecture="LlamaForCausalLM",
    parameters=13 * 10**9,
    gpu_count=2,
)
DOES_NOT_FIT = InspectionReport(
    fits=False, reason="DoesNotFit", message="Too \x1b[2Jbig.", remedies=["8 × A10"]
)


def test_failed_preflight_allocates_no_gpu_and_restart_reruns_it(kubectl, run_llm):
    fake_kubelet.add_node(kubectl, gpus=8, product="NVIDIA-A10")
    kubectl.apply(fake_kubelet.build_minimal_service(preflight=True, gpu={"type": "A10"}))
    finish_check(kubectl, DOES_NOT_FIT)
    wait_for_reason(kubectl, SERVICE_NAME, "DoesNotFit")
    assert not kubectl.get("deployment", SERVICE_NAME)
    output = run_llm("status", f"llm/{SERVICE_NAME}")
    assert "Failed (DoesNotFit)" in output
    assert r"Too \x1b[2Jbig. It would fit with: 8 × A10." in output

    run_llm("restart", SERVICE_NAME)
    finish_check(kubectl, FITS)
    fake_kubelet.start_pod(kubectl, scheduled=True)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    limits = get_container(kubectl.get("deployment", SERVICE_NAME))["resources"]["limits"]
    assert limits[fake_kubelet.GPU_RESOURCE] == "2"
    wait_for("the Job's deletion", lambda: not kubectl.list_objects("jobs"))
    fields = dict(line.split(":", 1) for line in run_llm("status", SERVICE_NAME).splitlines())
    assert fields["Phase"].strip() == "Ready (Serving)"
    assert fields["Model"].endswith(" (LlamaForCausalLM, 13.0B)")
    assert "DoesNotFit" in fields["Last failure"]


def test_failed_preflight_leaves_previous_version_serving_and_scalable(kubectl):
    old = fake_kubelet.deploy_service(kubectl)
    kubectl.apply(
        fake_kubelet.build_minimal_service(preflight=True, gpu={"type": "A10", "count": 1})
    )
    finish_check(kubectl, DOES_NOT_FIT)
    wait_for_reason(kubectl, SERVICE_NAME, "DoesNotFit")
    assert fake_kubelet.list_pod_names(kubectl) == [old]
    assert get_conditions(kubectl).items() >= {"Available": "True", "ModelFits": "False"}.items()

    kubectl("scale", f"llm/{SERVICE_NAME}", "--replicas=2")
    assert fake_kubelet.GPU_RESOURCE not in str(
        kubectl.get("pod", fake_kubelet.wait_for_new_pod(kubectl))["spec"]["containers"]
    )
    assert list_event_reasons(kubectl).count("DoesNotFit") == 1


def test_restart_with_upgrade_sets_both_annotations_and_replaces_pod(kubectl, run_llm):
    first = fake_kubelet.deploy_service(kubectl)
    assert "upgraded" in run_llm("restart", SERVICE_NAME, "--upgrade")
    annotations = kubectl.get("llm", SERVICE_NAME)["metadata"]["annotations"]
    assert annotations[RESTARTED_AT_ANNOTATION] == annotations[UPGRADED_AT_ANNOTATION]
    assert fake_kubelet.wait_for_new_pod(kubectl) != first


def test_kubectl_wait_ignores_ready_condition_from_before_restart(installation, kubectl, run_llm):
    fake_kubelet.deploy_service(kubectl)
    installation.stop_operator()
    run_llm("restart", SERVICE_NAME)
    with pytest.raises(SetupError, match="timed out"):
        kubectl("wait", f"llm/{SERVICE_NAME}", "--for=condition=Ready", "--timeout=1s")


def test_cli_resolves_context_and_namespace_like_kubectl(kubectl, run_llm):
    kubectl.apply(fake_kubelet.build_minimal_service(replicas=0))
    wait_for_reason(kubectl, SERVICE_NAME, "ScaledToZero")
    namespace, row = kubectl.namespace, [SERVICE_NAME, "Stopped", "0/0"]

    def get_rows(*arguments):
        return [line.split() for line in run_llm(*arguments).splitlines()]

    assert get_rows("status")[1][:3] == row
    assert get_rows("--context", "other", "-n", namespace, "status")[1][:3] == row
    assert [namespace, *row] in [cells[:4] for cells in get_rows("status", "--context=other", "-A")]
    assert "No LLMService found in the namespace default" in run_llm("status", "--context=other")
    assert "(did you mean demo?)" in run_llm("restart", "demoo", exit_code=1)
    assert "with name none" in run_llm("status", "--context=none", exit_code=1)


def test_preflight_job_targets_node_of_unrelated_pod_that_mounts_claim(kubectl):
    size = {"requests": {"storage": "1Gi"}}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": size}
    pod_spec = get_pod_spec(build_model_objects()["Deployment"]) | {"nodeName": "elsewhere"}
    kubectl.apply(
        {**PERSISTENT_VOLUME_CLAIM.type_meta, "metadata": {"name": "models"}, "spec": claim}
    )
    kubectl.apply({**POD.type_meta, "metadata": {"name": "uploader"}, "spec": pod_spec})
    kubectl.apply(build_llm_service())
    (job,) = wait_for("the preflight Job", lambda: kubectl.list_objects("jobs"))
    assert "'values': ['elsewhere']" in str(get_pod_spec(job)["affinity"])
