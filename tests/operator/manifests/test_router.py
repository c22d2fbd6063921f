"""Router pods, their RBAC permissions and their network objects."""

import json

import pytest

from llm_core.contracts.router_contract import (
    REQUIRES_API_KEY_LABEL,
    ROUTER_TOKEN_VARIABLE,
    SHARED_LABEL,
)
from llm_operator.config import OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.metadata import RESTARTED_AT_ANNOTATION, get_router_name
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.router import build_router_objects
from llm_operator.manifests.runtime_settings import API_KEYS_PATH
from llm_operator.manifests.spec_hash import compute_spec_hash
from tests.operator import fake_kubelet
from tests.operator.manifest_builders import (
    API_KEYS,
    NO_ROUTER,
    PVC_SOURCE,
    SERVICE_NAME,
    build_env,
    build_llm_service,
    build_model_objects,
    build_objects,
    build_router_objects_by_kind,
    get_container,
    get_env_values,
    get_pod_spec,
    parse_gateway_options,
    parse_service,
)

SCALING = {"minReplicas": 0, "maxReplicas": 3}
VLLM = {"command": ["vllm", "serve"], "port": 8000}
SECRET = {"secretKeyRef": {"name": "keys", "key": "list"}}
HOSTED = {"apiType": "anthropic", "modelName": "$(HOME)", "keySecretRef": {"name": "provider"}}


def build_router_deployment(**spec):
    return build_router_objects_by_kind(**spec)["Deployment"]


def build_router_pod(**spec):
    return build_router_deployment(**spec)["spec"]["template"]


def build_model_pod(**spec):
    return build_pod_template(parse_service(build_llm_service(**spec)), OperatorConfig())


def matches_selector(selector, pod):
    return selector.get("matchLabels", selector).items() <= pod["metadata"]["labels"].items()


def test_selectors_separate_router_pods_from_model_pods():
    spec = {"replicas": 2, "apiKeys": API_KEYS, **VLLM}
    model_objects, router_objects = (
        build_model_objects(**spec),
        build_router_objects_by_kind(**spec),
    )
    pods = build_model_pod(**spec), build_router_pod(**spec)

    def match_pods(manifest, field="selector"):
        return [matches_selector(manifest["spec"][field], pod) for pod in pods]

    for manifest in (
        model_objects["Deployment"],
        model_objects["PodDisruptionBudget"],
        router_objects["Service"],
    ):
        assert match_pods(manifest) == [True, False]
    for manifest in (
        router_objects["Deployment"],
        router_objects["PodDisruptionBudget"],
        model_objects["Service"],
    ):
        assert match_pods(manifest) == [False, True]
    assert match_pods(router_objects["NetworkPolicy"], "podSelector") == [True, False]
    ((peer,),) = (rule["from"] for rule in router_objects["NetworkPolicy"]["spec"]["ingress"])
    assert [matches_selector(peer["podSelector"], pod) for pod in pods] == [False, True]


def test_similar_service_names_produce_distinct_child_names():
    names = ["a", "a-router", "a-model", "a" * 63, "a" * 62 + "b", "a" * 46 + "-b"]
    services = (
        parse_service(build_llm_service(name, autoscaling=SCALING, nodes=2)) for name in names
    )
    keys = [
        (manifest["kind"], manifest["metadata"]["name"])
        for service in services
        for manifest in build_objects(service)
    ]
    assert len(keys) == len(set(keys))
    assert max(len(name) for _, name in keys) == 63


def test_disabled_router_creates_no_router_objects():
    assert build_router_objects_by_kind(router=NO_ROUTER) == {}
    assert matches_selector(
        build_model_objects(router=NO_ROUTER)["Service"]["spec"]["selector"], build_model_pod()
    )


@pytest.mark.parametrize(
    "change",
    [
        {"router": NO_ROUTER},
        {"router": {"replicas": 3, "waitSeconds": 5, "limits": {"concurrentRequests": 1}}},
        {"router": {"shared": True, "fallback": {"hosted": HOSTED}}, "allowAnonymous": True},
        {"autoscaling": SCALING},
    ],
)
@pytest.mark.parametrize("spec", [{}, {**VLLM, "env": build_env(OPENAI_API_KEYS="k")}])
def test_router_and_autoscaling_fields_leave_model_pod_unchanged(spec, change):
    assert build_model_pod(**spec, **change) == build_model_pod(**spec)


def test_custom_command_api_keys_leave_model_pod_unchanged():
    before, after = (
        parse_service(build_llm_service(**VLLM, **fields)) for fields in ({}, {"apiKeys": API_KEYS})
    )
    assert compute_spec_hash(before) == compute_spec_hash(after)
    assert build_model_pod(**VLLM) == build_model_pod(**VLLM, apiKeys=API_KEYS)


def test_router_pod_changes_on_restart_but_not_on_model_change():
    scaled = [{"autoscaling": SCALING | {"maxReplicas": max_replicas}} for max_replicas in (1, 2)]
    assert build_router_pod(**scaled[0]) == build_router_pod(
        **scaled[1], gpu={}, env=build_env(TP="2")
    )
    assert build_router_pod() != build_router_pod(restartedAt="now")
    restarted = parse_service(build_llm_service(), annotations={RESTARTED_AT_ANNOTATION: "now"})
    assert build_router_objects(restarted, OperatorConfig()) != build_router_objects(
        parse_service(build_llm_service()), OperatorConfig()
    )


def test_router_flags_include_object_names_and_rate_limits():
    limits = {"requestsPerMinute": 60, "tokensPerMinute": 900, "concurrentRequests": 2}
    objects = build_router_objects_by_kind(
        autoscaling=SCALING,
        router={"limits": limits, "waitSeconds": 0},
        model={**PVC_SOURCE, "adapters": [{"name": "sql", "path": "a"}]},
        env=build_env(MODEL_ID="$$(chat)"),
    )
    options = parse_gateway_options(objects["Deployment"])
    expected = {
        "router_for": SERVICE_NAME,
        "pods_service": objects["Service"]["metadata"]["name"],
        "lease": objects["Lease"]["metadata"]["name"],
        "requests_per_minute": 60,
        "tokens_per_minute": 900,
        "concurrent_requests": 2,
        "peers_service": SERVICE_NAME,
        "wait_timeout": 0,
    }
    assert {name: options[name] for name in expected} == expected
    assert list(options["model_id"]) == ["$(chat)", "sql"]


def test_router_grace_period_covers_queue_timeout_and_drain():
    deployment = build_router_deployment(router={"waitSeconds": 900}, rollout={"drainSeconds": 600})
    delay = parse_gateway_options(deployment)["drain_delay"]
    assert get_pod_spec(deployment)["terminationGracePeriodSeconds"] == delay + 900 + 600
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_hosted_fallback_key_is_mounted_only_in_routers():
    spec = {"apiKeys": API_KEYS, "router": {"fallback": {"hosted": HOSTED}}}
    deployment = build_router_deployment(
        **spec, env=build_env(https_proxy="http://proxy:3128", TP="1")
    )
    options = parse_gateway_options(deployment)
    entry = {"api_type": "anthropic", "model_name": "$(HOME)"}
    assert json.loads(options["router_fallback"]) == {"name": "$(HOME)", "hosted": entry}
    volume, mount = (
        get_pod_spec(deployment)["volumes"][-1],
        get_container(deployment)["volumeMounts"][-1],
    )
    (item,) = volume["secret"]["items"]
    assert (volume["secret"]["secretName"], item["key"]) == ("provider", "key")
    assert str(options["fallback_key_file"]) == f"{mount['mountPath']}/{item['path']}"
    assert get_env_values(deployment).keys() == {
        "API_KEYS_DIR",
        "https_proxy",
        ROUTER_TOKEN_VARIABLE,
    }
    assert "provider" not in str(build_model_pod(**spec))


def test_service_fallback_uses_cluster_url():
    options = parse_gateway_options(
        build_router_deployment(router={"fallback": {"service": "small"}})
    )
    url = "http://small.default.svc:8501"
    assert json.loads(options["router_fallback"]) == {"name": "small", "url": url}


@pytest.mark.parametrize("command", [{}, VLLM])
def test_router_mounts_api_keys_secret_without_sub_path(command):
    deployment = build_router_deployment(apiKeys=API_KEYS, **command)
    mount = {
        "name": "keys",
        "mountPath": get_env_values(deployment)["API_KEYS_DIR"],
        "readOnly": True,
    }
    assert get_container(deployment)["volumeMounts"] == [mount]
    assert get_pod_spec(deployment)["volumes"] == [{"name": "keys", "secret": API_KEYS}]


def test_router_inherits_api_keys_env_and_only_its_references():
    first = {"name": "FIRST", "valueFrom": SECRET}
    keys_env = build_env(BOTH="$(FIRST),b", OPENAI_API_KEYS="$(BOTH),$$(TOKEN)")
    deployment = build_router_deployment(env=[first, *build_env(TOKEN="private"), *keys_env])
    # If the variable is missing, the empty directory still enforces authentication.
    keys_directory = {"name": "API_KEYS_DIR", "value": API_KEYS_PATH}
    assert get_container(deployment)["env"][1:-1] == [keys_directory, first, *keys_env]
    assert get_pod_spec(deployment)["volumes"] == [{"name": "keys", "emptyDir": {}}]


def test_router_inherits_settings_from_args_env_from_and_pod_template():
    source, url = {"secretRef": {"name": "all"}}, "http://moderator/v1/moderations"
    patch = {"name": "model", "env": build_env(MODERATION_URL=url)}
    deployment = build_router_deployment(
        env=build_env(KEY="k"),
        envFrom=[source],
        args=["--api_keys", "$(KEY)", "--moderation-api-key=m", "--", "--api-keys=theirs"],
        podTemplate={"spec": {"containers": [patch]}},
    )
    options = parse_gateway_options(deployment)
    assert (options["api_keys"], options["moderation_api_key"]) == ("k", "m")
    assert get_env_values(deployment)["MODERATION_URL"] == url
    assert get_container(deployment)["envFrom"] == [source]


def test_router_ignores_custom_command_flags_and_forwards_any_route():
    options = parse_gateway_options(build_router_deployment(**VLLM, args=["--api-keys=k"]))
    assert (options["api_keys"], options["any_route"]) == (None, True)
    assert not parse_gateway_options(build_router_deployment())["any_route"]


@pytest.mark.parametrize(
    "spec",
    [
        {"env": build_env(API_KEYS_DIR="/mine")},
        {"env": [{"name": "API_KEYS_DIR", "valueFrom": SECRET}]},
        {"args": ["--api-keys-dir", "/mine"]},
        {
            "podTemplate": {
                "spec": {"containers": [{"name": "model", "args": ["--api-keys-dir=/a"]}]}
            }
        },
    ],
)
def test_keys_directory_not_mounted_in_router_is_rejected(spec):
    with pytest.raises(SpecError, match=r"cannot read the API keys.*spec\.apiKeys"):
        build_model_objects(**spec)
    assert build_model_objects(**spec, router=NO_ROUTER)


def test_operator_config_applies_to_router_pod():
    placement = {"nodeSelector": {"pool": "edge"}, "tolerations": [{"operator": "Exists"}]}
    resources = {"limits": {"cpu": "1"}}
    config = OperatorConfig(
        operator_image="r.example/operator:2",
        image_pull_secrets=["login"],
        router=placement | {"resources": resources},
    )
    patch = {"spec": {"imagePullSecrets": [{"name": "own"}], "priorityClassName": "gpu"}}
    deployment = build_router_deployment(config=config, podTemplate=patch)
    assert get_container(deployment)["image"] == "r.example/operator:2"
    assert get_container(deployment)["resources"] == resources
    assert get_pod_spec(deployment).items() >= placement.items()
    assert get_pod_spec(deployment)["imagePullSecrets"] == [{"name": "login"}, {"name": "own"}]
    assert "priorityClassName" not in get_pod_spec(deployment)


def test_router_only_policy_is_created_once_service_selects_routers():
    spec = {**VLLM, "env": build_env(OPENAI_API_KEYS="k")}
    direct, routed = (
        build_model_objects(context=BuildContext(uses_routers=uses_routers), **spec)
        for uses_routers in (False, True)
    )

    def has_network_policy(live, *pods, **spec):
        context = BuildContext(children=[live["Service"]], model_pods=pods)
        return "NetworkPolicy" in build_router_objects_by_kind(context=context, **spec)

    assert not has_network_policy(direct, **spec)
    assert has_network_policy(routed, **spec)
    assert not has_network_policy(routed, **VLLM)
    assert not has_network_policy(routed, build_model_pod(apiKeys=API_KEYS), apiKeys=API_KEYS)
    assert has_network_policy(
        routed, build_model_pod(**VLLM), apiKeys=API_KEYS
    )  # an old pod remains


def test_group_policy_does_not_open_router_only_port():
    policy = build_model_objects(nodes=2, apiKeys=API_KEYS, **VLLM)["NetworkPolicy"]["spec"]
    assert all(rule.get("from") for rule in policy["ingress"])


@pytest.mark.parametrize(
    ("spec", "running", "labels"),
    [
        ({"apiKeys": API_KEYS}, {"apiKeys": API_KEYS}, SHARED_LABEL | REQUIRES_API_KEY_LABEL),
        ({"apiKeys": API_KEYS}, {}, {}),
        ({"allowAnonymous": True}, {}, SHARED_LABEL),
        ({"allowAnonymous": True, "apiKeys": API_KEYS}, {}, SHARED_LABEL),
        (
            {"allowAnonymous": True, "apiKeys": API_KEYS},
            {"apiKeys": API_KEYS},
            SHARED_LABEL | REQUIRES_API_KEY_LABEL,
        ),
    ],
)
def test_shared_service_has_auth_label_only_if_all_routers_require_keys(spec, running, labels):
    pod = build_router_pod(**running)
    service = build_model_objects(
        context=BuildContext(router_pods=[pod]), router={"shared": True}, **spec
    )["Service"]
    assert (
        service["metadata"]["labels"]
        == build_model_objects()["Service"]["metadata"]["labels"] | labels
    )
    assert matches_selector(service["spec"]["selector"], pod)


def test_router_service_account_has_minimal_permissions(kubectl):
    """The operator must be able to grant them with only the chart's RBAC permissions."""
    kubectl.apply(fake_kubelet.build_minimal_service(autoscaling=SCALING, router={}))
    fake_kubelet.wait_for_new_pod(kubectl, "router")
    name = get_router_name(parse_service(build_llm_service()).metadata)

    def list_permissions(account):
        user = f"--as=system:serviceaccount:{kubectl.namespace}:{account}"
        rows = kubectl("auth", "can-i", "--list", "--no-headers", user).splitlines()
        return {" ".join(row.split()) for row in rows}

    assert list_permissions(name) - list_permissions("default") == {
        "endpointslices.discovery.k8s.io [] [] [list watch]",
        f"leases.coordination.k8s.io [] [{name}] [patch]",
        f"llmusages.llmservice.dev [] [{SERVICE_NAME}] [get create patch]",
    }


def test_routers_inherit_tracing_variables_and_allowed_origins():
    variables = {"NODE": "node-1", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://$(NODE):4318"}
    deployment = build_router_deployment(
        env=build_env(**variables, TP="1"), args=["--allowed-origins", "https://app.example.com"]
    )
    assert variables.items() <= get_env_values(deployment).items()
    assert "TP" not in get_env_values(deployment)
    assert parse_gateway_options(deployment)["allowed_origins"] == "https://app.example.com"
