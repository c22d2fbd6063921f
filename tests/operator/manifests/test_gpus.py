"""Which GPUs and nodes each image is allowed on, and the host memory of KV offload."""

import io
import json
import re

import pytest

from benchmarks.model_shapes import CONFIGS, write_model
from llm_cli.rendering import render_services
from llm_core.sizing.report import InspectionReport
from llm_core.units import GIB
from llm_operator.api.status import LLMServiceStatus, PodSizing
from llm_operator.config import GpuConfig, OperatorConfig
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.diagnosis.scheduling import check_gpu_nodes
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import JOB, WORKLOAD_KINDS
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.resources import (
    SERVERLESS_DISK_SIZE_ANNOTATION,
    SERVERLESS_GPU_TYPE_ANNOTATION,
)
from llm_operator.state.node_resources import can_fit_pod
from llm_operator.state.observed import ObservedState
from tests.operator import cluster_state_builders
from tests.operator.manifest_builders import (
    build_env,
    build_llm_service,
    build_model_objects,
    get_container,
)
from tests.operator.preflight.test_evaluation import FITS, PreflightLoop, run_job

V100, A10 = {"type": "V100"}, {"type": "A10", "count": 1}
HUB_MODEL = {"huggingface": {"id": "team/chat-7b"}}
SERVERLESS_NODE = {
    "metadata": {"name": "eklet-1", "labels": {"node.kubernetes.io/instance-type": "eklet"}},
    "status": {"allocatable": {cluster_state_builders.GPU_RESOURCE: 1000}},
}


def build_plan(config=cluster_state_builders.CONFIG, status=None, children=(), **spec):
    service = cluster_state_builders.make_service(**spec).model_copy(
        update={"status": status or LLMServiceStatus()}
    )
    return build_reconcile_plan(
        service, ObservedState(children), config, cluster_state_builders.NOW
    )


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"preflight": False},
        {"model": HUB_MODEL},
        {"gpu": {"type": "v100", "count": 2}},
        {"gpu": {"type": "Tesla-V100-SXM2-32GB"}},
        {"gpu": {"type": "Tesla-V100S-PCIE-32GB"}, "preflight": False},
        {"gpu": {"type": "old"}},
        {"image": "angel-vllm:0.1.0"},
        {"image": "registry.example:5000/llm/angel-vllm"},
        {"image": f"registry.example/llm/angel-vllm:v2@sha256:{'0' * 64}"},
        {"env": build_env(QUANTIZATION="ifq")},
    ],
)
def test_v100_with_angel_vllm_is_rejected_without_job_or_pod(spec):
    config = OperatorConfig(gpu=GpuConfig(types={"old": ["Tesla-V100-PCIE-16GB"]}))
    plan = build_plan(config, **{"gpu": V100} | spec)
    assert (plan.blocking_diagnosis.reason, plan.preflight.fits) == ("GpuTooOld", "False")
    assert "Change the image to angel-deepspeed" in plan.blocking_diagnosis.message
    assert not [write for write in plan.writes if write.kind in (JOB, *WORKLOAD_KINDS)]


@pytest.mark.parametrize("preflight", [True, False])
def test_v100_rejection_is_stable_across_reconciles(preflight):
    loop = PreflightLoop(gpu=V100, preflight=preflight)
    rejection = loop.decision
    assert not rejection.can_create_pods
    assert loop.step(3600) == rejection


@pytest.mark.parametrize(
    ("model", "count", "env", "args", "expected_env"),
    [
        ("Llama-2-7B", 1, {}, [], {}),
        ("Llama-2-13B", 2, {}, [], {"TP": "2"}),
        ("Llama-2-13B", 1, {"QUANTIZATION": "ifq"}, [], {"DS_DTYPE": "int8"}),
        ("Llama-2-70B", None, {"QUANTIZATION": "ifq_nf4"}, [], {"DS_DTYPE": "int8"}),
        ("Llama-2-70B", 8, {"MAX_NUM_SEQS": "8", "KV_OFFLOAD_GIB": "8"}, [], {"TP": "8"}),
        ("Llama-2-7B", 2, {"WORKER_NUM": "2"}, ["--", "--block-size=32"], {"WORKER_NUM": "2"}),
    ],
)
def test_v100_instruction_leads_to_accepted_spec(tmp_path, model, count, env, args, expected_env):
    gpu = V100 | {"count": count}
    message = PreflightLoop(gpu=gpu, env=build_env(**env), args=args).decision.result.message

    removed = "".join(re.findall("remove ([^;]+)", message))
    env = {name: value for name, value in env.items() if name not in removed}
    env |= dict(re.findall(r"set (\w+)=(\w+)", message))
    spec = {
        "image": re.search(r"Change the image to (\S+)", message)[1],
        "gpu": gpu,
        "env": build_env(**env),
        "args": [] if "the flags after --" in removed else args,
    }
    assert env == expected_env
    assert build_plan(**spec).blocking_diagnosis.reason == "Checking"
    write_model(tmp_path / "chat/7b", CONFIGS[model])
    assert run_job(tmp_path, **spec).reason == "Fits"


@pytest.mark.parametrize("spec", [{"nodes": 2}, {"command": ["vllm", "serve"]}])
def test_v100_spec_that_deepspeed_cannot_serve_needs_newer_gpu(spec):
    message = build_plan(gpu=V100, **spec).blocking_diagnosis.message
    assert message.endswith("Use a GPU of compute capability 7.5 or higher.")


def test_custom_build_is_sized_on_v100(tmp_path):
    write_model(tmp_path / "chat/7b", CONFIGS["Llama-2-7B"])
    assert run_job(tmp_path, gpu=V100, image="r.example/angel-vllm-cu126:1").reason == "Fits"


def test_version_admitted_by_earlier_operator_keeps_its_pods():
    # With this table the label is not known to be a V100's, as it was not to that operator.
    lenient = OperatorConfig(gpu=GpuConfig(types={"ours": ["Unknown-Card"]}))
    strict = OperatorConfig(gpu=GpuConfig(types={"ours": ["Tesla-V100-PCIE-16GB"]}))
    spec = {"gpu": {"type": "ours"}, "preflight": False}
    first = build_plan(lenient, **spec)
    status = LLMServiceStatus(preflight=first.preflight, rollout=first.workload.revisions.rollout)
    children = [write.manifest for write in first.writes]
    upgraded = build_plan(strict, status, children, **spec)
    assert (upgraded.blocking_diagnosis, upgraded.preflight) == (None, first.preflight)
    assert upgraded.workload.revisions.desired_template == first.workload.revisions.desired_template


def test_render_rejects_v100_with_angel_vllm():
    rendering = render_services(
        io.BytesIO(json.dumps(build_llm_service(gpu=V100)).encode()), OperatorConfig()
    )
    assert rendering.objects == []
    assert "angel-deepspeed" in rendering.errors[0]


@pytest.mark.parametrize(
    ("image", "product", "is_allowed"),
    [
        ("angel-vllm", "Tesla-V100-SXM2-16GB", False),
        ("angel-vllm", "NVIDIA-A10", True),
        ("angel-vllm", None, True),
        ("angel-deepspeed", "Tesla-V100-SXM2-16GB", True),
    ],
)
def test_pod_without_gpu_type_avoids_gpus_its_image_cannot_use(image, product, is_allowed):
    assert (
        can_fit_pod(
            cluster_state_builders.make_node(product),
            cluster_state_builders.make_template(image=image, gpu={}),
        )
        is is_allowed
    )


def diagnose_unscheduled_pod(nodes, **spec):
    pod = cluster_state_builders.make_unschedulable_pod(
        "0/1 nodes are available.", cluster_state_builders.make_template(**spec)
    )
    return check_gpu_nodes(pod, cluster_state_builders.make_workload_state(pod, nodes=nodes))


def test_pod_without_gpu_type_in_v100_cluster_gets_instruction():
    v100 = cluster_state_builders.make_node("Tesla-V100-SXM2-32GB")
    assert "spec.image to angel-deepspeed" in diagnose_unscheduled_pod([v100], gpu={}).message
    assert (
        diagnose_unscheduled_pod([v100, cluster_state_builders.make_node("NVIDIA-A10")], gpu={})
        is None
    )


@pytest.mark.parametrize(
    ("image", "gpu_type", "config", "annotation"),
    [
        ("angel-vllm", "a10", {}, None),
        ("angel-vllm", "L20", {}, None),
        ("r.example/angel-vllm:2", "L20", {}, None),
        ("angel-deepspeed", "V100", {}, None),
        ("angel-deepspeed", "L20", {}, "L20"),
        ("angel-deepspeed", "L20", {"serverless": False}, None),
        ("angel-deepspeed", "V100", {"serverless_cuda_major": 12}, "V100"),
        ("angel-vllm", "a10", {"serverless_cuda_major": 13}, "A10*PNV4"),
        ("angel-vllm", "H100", {"serverless_cuda_major": 13}, None),
        ("r.example/own-server:1", "T4", {}, "T4"),
    ],
)
def test_serverless_node_is_allowed_only_with_new_enough_driver(
    image, gpu_type, config, annotation
):
    service = cluster_state_builders.make_service(image=image, gpu={"type": gpu_type})
    template = build_pod_template(service, OperatorConfig(gpu=GpuConfig(**config)))
    annotations = template["metadata"]["annotations"]
    assert annotations.get(SERVERLESS_GPU_TYPE_ANNOTATION) == annotation
    assert annotations.get(SERVERLESS_DISK_SIZE_ANNOTATION) == (annotation and "60")
    assert can_fit_pod(SERVERLESS_NODE, template) is bool(annotation)


@pytest.mark.parametrize(
    ("spec", "disk_gib"),
    [
        ({}, "150"),
        ({"gpu": {"type": "L20", "count": 2}}, "240"),
        ({"env": build_env(QUANTIZATION="ifq_nf4")}, "204"),
        (
            {"podTemplate": {"metadata": {"annotations": {SERVERLESS_DISK_SIZE_ANNOTATION: "80"}}}},
            "80",
        ),
    ],
)
def test_serverless_disk_holds_hub_download(spec, disk_gib):
    service = cluster_state_builders.make_service(
        **{"model": HUB_MODEL, "gpu": {"type": "L20"}} | spec
    )
    template = build_pod_template(service, OperatorConfig(gpu=GpuConfig(serverless_cuda_major=13)))
    assert template["metadata"]["annotations"][SERVERLESS_DISK_SIZE_ANNOTATION] == disk_gib


def test_unscheduled_pod_reports_why_serverless_nodes_are_not_used():
    diagnosis = diagnose_unscheduled_pod([SERVERLESS_NODE], gpu=A10)
    assert diagnosis.reason == "NoSuchGpu"
    assert "driver for CUDA 13 (angel-vllm)" in diagnosis.message
    assert "Serverless" not in diagnose_unscheduled_pod([], gpu=A10).message
    allowed = {"image": "angel-deepspeed", "gpu": {"type": "L20"}}
    assert diagnose_unscheduled_pod([SERVERLESS_NODE], **allowed) is None


@pytest.mark.parametrize(
    ("spec", "sizing", "offload_mib"),
    [
        ({"env": build_env(KV_OFFLOAD_GIB="8")}, None, 8192),
        ({"args": ["--kv-offload-gib=0.5"]}, None, 512),
        ({"envFrom": [{"configMapRef": {"name": "tuning"}}]}, PodSizing(kv_offload_mib=4096), 4096),
    ],
)
def test_kv_offload_is_added_to_memory_request(spec, sizing, offload_mib):
    requests = get_container(build_model_objects(sizing=sizing, gpu=A10, **spec)["Deployment"])[
        "resources"
    ]["requests"]
    assert requests["memory"] == f"{23_028 + 2048 + offload_mib}Mi"


def build_pod_template_limit(limit):
    model = {"name": "model", "resources": {"limits": {"memory": limit}}}
    return {"podTemplate": {"spec": {"containers": [model]}}}


SMALL_SHM = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"gpu": None}, "KV_OFFLOAD_GIB=8 needs a GPU"),
        ({"resources": {"limits": {"memory": "9727Mi"}}}, "is 9727Mi; raise it to 9728Mi"),
        (build_pod_template_limit("8Gi"), "is 8Gi; raise it to 9728Mi"),
        ({"podTemplate": {"spec": {"volumes": [SMALL_SHM]}}}, "sizeLimit of the volume shm"),
    ],
)
def test_kv_offload_that_pod_cannot_hold_is_invalid(spec, message):
    with pytest.raises(SpecError, match=message):
        build_model_objects(**{"gpu": A10, "env": build_env(KV_OFFLOAD_GIB="8")} | spec)


@pytest.mark.parametrize("limit", ["9728Mi", "invalid"])
def test_kv_offload_check_passes_sufficient_or_unparsable_limit(limit):
    objects = build_model_objects(
        gpu=A10, env=build_env(KV_OFFLOAD_GIB="8"), **build_pod_template_limit(limit)
    )
    assert get_container(objects["Deployment"])["resources"]["limits"]["memory"] == limit


@pytest.mark.parametrize(("limit", "reason"), [("8Gi", "InvalidSettings"), ("32Gi", "Fits")])
def test_kv_offload_seen_only_by_preflight_is_checked_against_limit(limit, reason):
    report = FITS.model_copy(update={"kv_offload_bytes": 8 * GIB})
    decision = PreflightLoop(gpu=A10, resources={"limits": {"memory": limit}}).finish(report)
    assert (decision.result.reason, decision.sizing.kv_offload_mib) == (reason, 8192)


@pytest.mark.parametrize(
    ("enforce_eager", "expected_env"), [("0", {}), ("1", {"ENFORCE_EAGER": "1"})]
)
def test_unchecked_version_inherits_eager_but_not_compilation_or_offload(
    enforce_eager, expected_env
):
    loop = PreflightLoop(gpu=A10)
    sizes = {"gpu_count": 1, "kv_offload_bytes": GIB}
    suggested = {"ENFORCE_EAGER": enforce_eager}
    loop.finish(
        InspectionReport(
            fits=True, reason="Fits", message="", suggested_settings=suggested, **sizes
        )
    )
    sizing = loop.change(gpu=A10, args=["--model-id=b"], preflight=False).sizing
    assert sizing == PodSizing(gpu_count=1, env=expected_env)
