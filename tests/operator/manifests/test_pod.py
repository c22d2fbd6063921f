"""The model's pod and its workload, with no cluster."""

import pytest

from llm_core.settings import read_settings
from llm_operator.api.spec import GpuSpec
from llm_operator.api.status import PodSizing
from llm_operator.config import GpuConfig, OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.manifests.gpus import get_gpu_products, resolve_gpu_type
from llm_operator.manifests.images import get_image
from llm_operator.manifests.metadata import (
    RESTARTED_AT_ANNOTATION,
    UPGRADED_AT_ANNOTATION,
    build_child_name,
)
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.spec_hash import compute_spec_hash, get_spec_hash
from llm_operator.manifests.workload import build_workload_objects
from tests.operator.manifest_builders import (
    API_KEYS,
    PVC_SOURCE,
    build_env,
    build_llm_service,
    build_model_objects,
    get_container,
    get_env_values,
    get_pod_spec,
    parse_service,
)


def build_release_config(tag):
    images = {
        f"angel-{engine}": {
            device: f"r.example/{engine}-{device}:{tag}" for device in ("gpu", "cpu")
        }
        for engine in ("vllm", "deepspeed")
    }
    return OperatorConfig(images=images)


def build_deployment(config=None, sizing=None, **spec):
    return build_model_objects(config or build_release_config(1), sizing=sizing, **spec)[
        "Deployment"
    ]


def get_node_selector_terms(manifest):
    affinity = get_pod_spec(manifest)["affinity"]["nodeAffinity"]
    terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return [{match["key"]: match["values"] for match in term["matchExpressions"]} for term in terms]


@pytest.mark.parametrize(
    ("spec", "image"),
    [
        ({}, "r.example/vllm-cpu:1"),
        ({"gpu": {}}, "r.example/vllm-gpu:1"),
        ({"image": "angel-deepspeed", "gpu": {}}, "r.example/deepspeed-gpu:1"),
        ({"image": "vllm/vllm-openai", "gpu": {}}, "vllm/vllm-openai"),
        ({"image": "mine:2"}, "mine:2"),
    ],
)
def test_image_alias_resolves_by_device_and_full_reference_is_kept(spec, image):
    assert get_container(build_deployment(**spec))["image"] == image


@pytest.mark.parametrize(
    ("spec", "annotations", "image"),
    [
        ({"env": build_env(SEED="1")}, {}, "r.example/vllm-cpu:1"),
        ({}, {RESTARTED_AT_ANNOTATION: "noon"}, "r.example/vllm-cpu:1"),
        ({}, {UPGRADED_AT_ANNOTATION: "noon"}, "r.example/vllm-cpu:2"),
        ({"gpu": {}}, {}, "r.example/vllm-gpu:2"),
        ({"image": "angel-deepspeed"}, {}, "r.example/deepspeed-cpu:2"),
    ],
)
def test_image_is_pinned_until_changed_or_upgraded(spec, annotations, image):
    previous = build_pod_template(parse_service(build_llm_service()), build_release_config(1))
    changed = parse_service(build_llm_service(**spec), annotations=annotations)
    template = build_pod_template(changed, build_release_config(2), previous_template=previous)
    assert get_image(template) == image
    assert get_spec_hash(template) == compute_spec_hash(changed) != get_spec_hash(previous)


@pytest.mark.parametrize(
    "change",
    [
        {"replicas": 3},
        {"preflight": False},
        {"rollout": {"strategy": "InPlace"}},
        {"service": {"type": "LoadBalancer"}, "allowAnonymous": True},
        {"ingress": {"host": "llm.example"}},
        {"nodes": 1, "port": 8501, "args": [], "rollout": {"drainSeconds": 120}},
    ],
    ids=str,
)
def test_non_pod_field_leaves_pod_template_unchanged(change):
    before, after = build_deployment(apiKeys=API_KEYS), build_deployment(apiKeys=API_KEYS, **change)
    assert before["spec"]["template"] == after["spec"]["template"]


def test_every_pod_field_changes_spec_hash():
    changes = [
        {},
        {"model": PVC_SOURCE},
        {"gpu": {}},
        {"nodes": 2},
        {"port": 80},
        {"args": ["--seed=1"]},
        {"envFrom": [{"secretRef": {"name": "a"}}]},
        {"resources": {"limits": {"cpu": 1}}},
        {"apiKeys": API_KEYS},
        {"rollout": {"drainSeconds": 9}},
        {"podTemplate": {"spec": {"priorityClassName": "high"}}},
        {"podTemplate": {"spec": {"enableServiceLinks": None}}},
    ]
    assert len(
        {compute_spec_hash(parse_service(build_llm_service(**spec))) for spec in changes}
    ) == len(changes)


def test_spec_hash_is_stable_across_releases():
    resource = build_llm_service(gpu={"type": "A10"}, env=build_env(QUANTIZATION="ifq"))
    assert compute_spec_hash(parse_service(resource)) == "7fde4404383bbfea"


@pytest.mark.parametrize(
    ("path", "sub_path"), [("/a/b", "a/b"), ("a//b/", "a/b"), ("./a", "a"), ("/", None)]
)
def test_model_directory_is_mounted_read_only(path, sub_path):
    manifest = build_deployment(model={"hostPath": {"path": "/models"}, "path": path})
    mount = get_container(manifest)["volumeMounts"][0]
    assert mount.pop("subPath", None) == sub_path
    assert mount == {"name": "model", "mountPath": "/data/model", "readOnly": True}
    assert get_pod_spec(manifest)["volumes"][0]["hostPath"] == {
        "path": "/models",
        "type": "Directory",
    }


def test_base_model_and_adapter_settings_match_mount_paths():
    adapters = [{"name": "sql", "path": "/lora/a,b=$(C)"}, {"name": "v1.2", "path": "lora/d"}]
    manifest = build_deployment(
        model={**PVC_SOURCE, "path": "tuned", "basePath": "base", "adapters": adapters}
    )
    mounted = {
        mount["mountPath"]: mount.get("subPath")
        for mount in get_container(manifest)["volumeMounts"]
    }
    settings = read_settings([], get_env_values(manifest))
    assert (mounted[settings.model_path], mounted[settings.base_model_path]) == ("tuned", "base")
    assert {name: mounted[path] for name, path in settings.adapter.items()} == {
        "sql": "lora/a,b=$(C)",
        "v1.2": "lora/d",
    }


def test_default_pod_omits_unneeded_fields():
    pod = get_pod_spec(build_deployment())
    assert pod["automountServiceAccountToken"] is False
    assert pod["enableServiceLinks"] is False
    assert "fsGroup" not in pod["securityContext"]
    assert not {"affinity", "tolerations", "runtimeClassName", "initContainers"} & pod.keys()
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]


def test_grace_period_covers_pre_stop_delay_and_drain():
    manifest = build_deployment(rollout={"drainSeconds": 600})
    pre_stop_seconds = get_container(manifest)["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pre_stop_seconds > 0
    assert get_pod_spec(manifest)["terminationGracePeriodSeconds"] == pre_stop_seconds + 600


def test_container_fields_pass_through_verbatim():
    special_text = "{{ .Values }} \"$HOME\" $(USER) 'x'\n- y: `z`"
    fields = {
        "command": ["sh", "-c"],
        "args": [special_text],
        "envFrom": [{"secretRef": {"name": "keys"}, "prefix": "A_"}],
        "resources": {"requests": {"cpu": 2, "memory": "1Gi"}},
    }
    env = build_env(HOME=special_text)
    manifest = get_container(build_deployment(env=env, **fields))
    assert {name: manifest[name] for name in fields} == fields
    assert [variable for variable in manifest["env"] if variable["name"] == "HOME"] == env


@pytest.mark.parametrize(
    ("command", "probe"),
    [([], "httpGet"), (["/opt/venv/bin/run", "--seed=2"], "httpGet"), (["vllm"], "tcpSocket")],
)
def test_probes_use_http_only_for_runtime(command, probe):
    manifest = get_container(build_deployment(command=command))
    assert all(probe in manifest[f"{name}Probe"] for name in ("startup", "readiness", "liveness"))


@pytest.mark.parametrize("port", [8501, 8502, 9000])
def test_runtime_port_settings_match_container_ports(port):
    manifest = build_deployment(port=port)
    settings = read_settings([], get_env_values(manifest))
    declared = {entry["name"]: entry["containerPort"] for entry in get_container(manifest)["ports"]}
    assert declared == {"http": settings.port, "public": settings.public_port}
    assert settings.port == port != settings.public_port


def test_gpu_request_follows_operator_config():
    gpu = GpuConfig(resource_name="example.com/gpu", product_label="card", runtime_class_name="nv")
    manifest = build_deployment(
        OperatorConfig(gpu=gpu, image_pull_secrets=["login"]), gpu={"type": "l4", "count": 2}
    )
    pod = get_pod_spec(manifest)
    assert get_node_selector_terms(manifest) == [{"card": ["NVIDIA-L4"]}]
    assert get_container(manifest)["resources"]["limits"] == {"example.com/gpu": 2}
    assert (pod["runtimeClassName"], pod["tolerations"]) == ("nv", gpu.tolerations)
    assert pod["imagePullSecrets"] == [{"name": "login"}]


@pytest.mark.parametrize(
    ("gpu_type", "labels"),
    [("pnv5B", ["NVIDIA-L20"]), ("T4", ["Our-T4"]), ("NVIDIA-B200", ["NVIDIA-B200"])],
)
def test_gpu_products_prefer_chart_then_builtin_type_then_literal_label(gpu_type, labels):
    assert get_gpu_products(gpu_type, GpuConfig(types={"t4": ["Our-T4"]})) == labels


@pytest.mark.parametrize(
    ("spec", "preflight_count", "count"),
    [
        ({"gpu": {}}, None, 1),
        ({"gpu": {}}, 4, 4),
        ({"gpu": {"count": 2}}, 4, 2),
        ({"gpu": {}, "env": build_env(TP="2", WORKER_NUM="3")}, None, 6),
    ],
)
def test_gpu_count_prefers_spec_then_preflight_then_settings(spec, preflight_count, count):
    manifest = build_deployment(sizing=PodSizing(gpu_count=preflight_count), **spec)
    assert get_container(manifest)["resources"]["limits"] == {"nvidia.com/gpu": count}


@pytest.mark.parametrize(
    ("spec", "resources"),
    [
        (
            {"gpu": {"type": "V100", "count": 2}},
            {"requests": {"cpu": 6, "memory": "69632Mi"}, "limits": {"nvidia.com/gpu": 2}},
        ),
        (
            {"gpu": {}, "resources": {"limits": {"memory": "8Gi"}}},
            {"requests": {"cpu": 3}, "limits": {"memory": "8Gi", "nvidia.com/gpu": 1}},
        ),
        ({}, {"requests": {"cpu": "500m", "memory": "2048Mi"}, "limits": {"memory": "2048Mi"}}),
        (
            {"resources": {"requests": {"memory": "9Gi"}}},
            {"requests": {"cpu": "500m", "memory": "9Gi"}},
        ),
    ],
)
def test_user_resources_override_defaults(spec, resources):
    assert (
        get_container(build_deployment(sizing=PodSizing(memory_mib=2048), **spec))["resources"]
        == resources
    )


@pytest.mark.parametrize(("env", "eager"), [([], "1"), (build_env(ENFORCE_EAGER="0"), "0")])
def test_user_env_overrides_preflight_env(env, eager):
    manifest = build_deployment(sizing=PodSizing(env={"ENFORCE_EAGER": "1"}), env=env)
    values = [
        var["value"] for var in get_container(manifest)["env"] if var["name"] == "ENFORCE_EAGER"
    ]
    assert values == [eager]


@pytest.mark.parametrize(("in_place", "surge", "unavailable"), [(False, 1, 0), (True, 0, 1)])
def test_rolling_update_replaces_one_pod_at_a_time(in_place, surge, unavailable):
    service = parse_service(build_llm_service())
    (manifest,) = build_workload_objects(
        service, build_pod_template(service, OperatorConfig()), replicas=1, in_place=in_place
    )
    update = manifest["spec"]["strategy"]["rollingUpdate"]
    assert update == {"maxSurge": surge, "maxUnavailable": unavailable}


def test_workload_kind_follows_template_instead_of_spec():
    single_node, multi_node = (parse_service(build_llm_service(nodes=nodes)) for nodes in (1, 2))

    def get_workload_kind(service, template_source):
        template = build_pod_template(template_source, OperatorConfig())
        return build_workload_objects(service, template, replicas=1)[-1]["kind"]

    assert get_workload_kind(multi_node, single_node) == "Deployment"
    assert get_workload_kind(single_node, multi_node) == "StatefulSet"


def test_child_names_are_unique_and_within_max_length():
    pairs = [("a", "b-c"), ("a-b", "c"), ("a" * 62 + "x", "0"), ("a" * 62 + "y", "0")]
    names = {
        build_child_name(parse_service(build_llm_service(name)).metadata, suffix, 52)
        for name, suffix in pairs
    }
    assert len(names) == len(pairs)
    assert max(map(len, names)) == 52


def build_patched_deployment(spec, **fields):
    return build_deployment(podTemplate={"spec": spec}, **fields)


def test_pod_template_merges_with_generated_pod():
    toleration = {"key": "team", "operator": "Exists"}
    manifest = build_patched_deployment(
        {
            "tolerations": [toleration],
            "imagePullSecrets": [{"name": "mine"}],
            "securityContext": {"runAsUser": 7},
            "containers": [
                {"name": "sidecar", "image": "proxy:1"},
                {"name": "model", "env": build_env(A="1")},
            ],
        },
        config=OperatorConfig(image_pull_secrets=["login"]),
        gpu={},
    )
    pod = get_pod_spec(manifest)
    assert pod["tolerations"] == [*GpuConfig().tolerations, toleration]
    assert pod["imagePullSecrets"] == [{"name": "login"}, {"name": "mine"}]
    assert (pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsNonRoot"]) == (
        7,
        True,
    )
    assert [container["name"] for container in pod["containers"]] == ["model", "sidecar"]
    assert {"A", "HOME"} <= get_env_values(manifest).keys()


def test_pod_template_affinity_intersects_gpu_affinity():
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [z]}]} for z in "ab"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": zones}}
    manifest = build_patched_deployment(
        {"affinity": {"nodeAffinity": required}}, gpu={"type": "L4"}
    )
    assert get_node_selector_terms(manifest) == [
        {"nvidia.com/gpu.product": ["NVIDIA-L4"], "zone": [zone]} for zone in "ab"
    ]


def test_pod_template_replaces_volume_and_probe_handler_and_removes_null_field():
    cache = {"name": "home", "persistentVolumeClaim": {"claimName": "cache"}}
    model = {"name": "model", "livenessProbe": {"exec": {"command": ["true"]}}, "lifecycle": None}
    manifest = build_patched_deployment({"volumes": [cache], "containers": [model]})
    assert cache in get_pod_spec(manifest)["volumes"]
    assert {"exec", "httpGet"} & get_container(manifest)["livenessProbe"].keys() == {"exec"}
    assert "lifecycle" not in get_container(manifest)


def test_pod_template_cannot_override_selector_labels():
    labels = {"team": "a", "llmservice.dev/service": "other", "llmservice.dev/keys": "required"}
    template = build_deployment(podTemplate={"metadata": {"labels": labels}})["spec"]["template"]
    assert [template["metadata"]["labels"][name] for name in labels] == ["a", "demo", "none"]


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"containers": {"name": "a"}}, r"spec.podTemplate.spec.containers must be a list"),
        ({"containers": [{"image": "a"}]}, r"spec.containers\[0\] needs a name"),
        ({"volumes": ["a"]}, r"spec.volumes\[0\] must be a mapping"),
        ({"securityContext": 1}, r"spec.securityContext must be a mapping"),
        ({"containers": None}, "cannot change the image"),
        ({"containers": [{"name": "model", "command": ["sh"]}]}, "use spec.command"),
        ({"containers": [{"name": "model", "env": None}]}, "cannot remove the env"),
        ({"containers": [{"name": "model", "volumeMounts": None}]}, "cannot remove the volumeM"),
        ({"containers": [{"name": "a", "ports": [{"port": 1}]}]}, "containerPort: Field required"),
        ({"initContainers": "a"}, "initContainers: Input should be a valid list"),
        ({"volumes": None}, "volumes: Field required"),
        ({"volumes": [{"name": "a", "persistentVolumeClaim": {"name": "a"}}]}, "claimName: Field"),
    ],
)
def test_malformed_pod_template_is_rejected_with_field_path(spec, expected_message):
    with pytest.raises(SpecError, match=expected_message):
        build_patched_deployment(spec)


def test_chart_gpu_type_is_sized_by_its_product():
    config = GpuConfig(types={"A100": ["NVIDIA-A100-SXM4-80GB"]})
    assert resolve_gpu_type(GpuSpec(type="A100"), config).smallest_card.memory_mib == 81_920
    assert resolve_gpu_type(GpuSpec(type="A100"), GpuConfig()).smallest_card.memory_mib == 40_960
