"""GPU type aliases, and GPU resources that are requested outside `spec.gpu`."""

import io
import json

import pytest

from llm_cli.rendering import render_services
from llm_operator.api.spec import GpuSpec
from llm_operator.config import GpuConfig, OperatorConfig
from llm_operator.diagnosis.scheduling import check_gpu_nodes
from llm_operator.errors import SpecError
from llm_operator.manifests.gpus import get_gpu_products, resolve_gpu_type
from llm_operator.preflight.job import build_preflight_job
from llm_operator.state.observed import ClusterContext, ObservedState
from tests.operator import cluster_state_builders
from tests.operator.manifest_builders import build_llm_service, build_model_objects, get_container

MIG = "nvidia.com/mig-3g.40gb"
IMAGES = OperatorConfig().images["angel-vllm"]


def build_limits(resource_name):
    return {"resources": {"limits": {resource_name: 1}}}


def build_pod_template(resource_name):
    model_container = {"name": "model", **build_limits(resource_name)}
    return {"podTemplate": {"spec": {"containers": [model_container]}}}


def test_alias_selects_the_cards_and_its_literal_label():
    expected = ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe", "A100-80G"]
    assert get_gpu_products("A100-80G", GpuConfig()) == expected
    assert resolve_gpu_type(GpuSpec(type="A100-80G"), GpuConfig()).name == "A100-80GB"


def test_alias_follows_the_charts_definition_of_its_type():
    config = GpuConfig(types={"A100-80GB": ["Our-A100"]})
    assert get_gpu_products("A100-80G", config) == ["Our-A100", "A100-80G"]


def test_render_warns_only_of_an_unknown_type():
    def get_warnings(gpu_type):
        manifest = json.dumps(build_llm_service(gpu={"type": gpu_type, "count": 1}))
        config = OperatorConfig(gpu=GpuConfig(types={"ours": ["Our-Card"]}))
        return render_services(io.BytesIO(manifest.encode()), config).warnings

    assert get_warnings("A100-80G") == get_warnings("ours") == []
    (warning,) = get_warnings("H1000")
    assert "H1000 is not a known GPU type (did you mean H100" in warning


def test_status_suggests_a_type_when_no_node_has_the_label():
    template = cluster_state_builders.make_template(gpu={"type": "H1000", "count": 1})
    pod = cluster_state_builders.make_unschedulable_pod(
        cluster_state_builders.INSUFFICIENT_GPU_MESSAGE, template
    )
    workload = cluster_state_builders.make_workload_state(
        pod, new=template, nodes=[cluster_state_builders.make_node("NVIDIA-H100-PCIe")]
    )
    assert "H1000 (did you mean H100" in check_gpu_nodes(pod, workload).message


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (build_limits(MIG), f"CPU image cannot use {MIG}; .* such as {IMAGES.gpu}"),
        (build_limits("nvidia.com/gpu.shared"), "CPU image cannot use"),
        (build_limits("tencent.com/vcuda-core"), "CPU image cannot use"),
        (build_limits("amd.com/gpu") | {"image": IMAGES.cpu}, "CPU image cannot use"),
        (build_pod_template(MIG), "CPU image cannot use"),
        (build_pod_template("nvidia.com/gpu"), "move it to spec.gpu.count"),
        (build_limits(MIG) | {"gpu": {}}, f"nvidia.com/gpu as well as {MIG}"),
    ],
)
def test_unusable_gpu_resource_is_rejected(spec, expected):
    with pytest.raises(SpecError, match=expected):
        build_model_objects(**spec)


@pytest.mark.parametrize(
    ("resource_name", "spec", "expected_image"),
    [
        (MIG, {"image": IMAGES.gpu}, IMAGES.gpu),
        ("nvidia.com/gpumem", {"gpu": {}}, IMAGES.gpu),
        ("rdma/hca", {}, IMAGES.cpu),
    ],
)
def test_usable_extended_resource_is_kept(resource_name, spec, expected_image):
    model_container = get_container(
        build_model_objects(**build_limits(resource_name), **spec)["Deployment"]
    )
    assert model_container["image"] == expected_image
    assert resource_name in model_container["resources"]["limits"]


def test_mig_resource_from_the_chart_gets_the_gpu_image():
    config = OperatorConfig(gpu=GpuConfig(resource_name=MIG))
    model_container = get_container(build_model_objects(config, gpu={})["Deployment"])
    assert model_container["image"] == IMAGES.gpu
    assert model_container["resources"]["limits"] == {MIG: 1}


def test_preflight_prefers_the_nodes_memory_label_for_a_consumer_card():
    node = cluster_state_builders.make_node("NVIDIA-GeForce-RTX-4090")
    node["metadata"]["labels"]["nvidia.com/gpu.memory"] = "49140"
    job = build_preflight_job(
        cluster_state_builders.make_service(gpu={"type": "4090"}),
        OperatorConfig(),
        ObservedState(cluster=ClusterContext(nodes=[node])),
    )
    assert {"--gpu=RTX-4090", "--gpu-memory=49140"} <= set(get_container(job)["args"])
