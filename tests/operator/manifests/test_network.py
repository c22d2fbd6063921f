"""API keys, the client Service, the Ingress, the HTTPRoute and the PodDisruptionBudget."""

import pytest

from llm_core.http.api_keys import ApiKeyStore
from llm_core.settings import read_settings
from llm_operator.manifests.context import BuildContext
from tests.operator.manifest_builders import (
    API_KEYS,
    NO_ROUTER,
    build_model_objects,
    build_router_objects_by_kind,
    get_container,
    get_env_values,
    get_pod_spec,
)

LOAD_BALANCER = {"service": {"type": "LoadBalancer"}}
NON_V1_ROUTES = ("v2/rerank", "rerank", "score", "tokenize", "detokenize")
INGRESS = {"ingress": {"host": "llm.example"}}
PARENT_REFS = {"parentRefs": [{"name": "public"}]}
HTTP_ROUTE = {"httpRoute": PARENT_REFS}


def build_pod(**spec):
    return build_model_objects(**spec)["Deployment"]["spec"]["template"]


class DirectBackend:
    """The Service selects model pods: the router is disabled or not yet ready."""

    build_pod = staticmethod(build_pod)

    @staticmethod
    def build_objects(pods=(), children=(), **spec):
        return build_model_objects(
            context=BuildContext(model_pods=pods, children=children, uses_routers=False), **spec
        )


class RouterBackend:
    @staticmethod
    def build_pod(**spec):
        return build_router_objects_by_kind(**spec)["Deployment"]["spec"]["template"]

    @staticmethod
    def build_objects(pods=(), children=(), **spec):
        return build_model_objects(
            context=BuildContext(router_pods=pods, children=children), **spec
        )


parametrize_backend = pytest.mark.parametrize("backend", [DirectBackend, RouterBackend])


def resolve_target_port(objects, pod):
    """Return the port of `pod` that the Service targets, or None if there is none."""
    spec = objects["Service"]["spec"]
    if not spec["selector"].items() <= pod["metadata"]["labels"].items():
        return None
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    (service_port,) = spec["ports"]
    return ports.get(service_port["targetPort"])


def is_exposed(objects):
    has_route = "Ingress" in objects or "HTTPRoute" in objects
    return has_route or objects["Service"]["spec"]["type"] != "ClusterIP"


def test_api_keys_secret_is_mounted_without_sub_path():
    deployment = build_model_objects(apiKeys=API_KEYS)["Deployment"]
    keys_directory = read_settings([], get_env_values(deployment)).api_keys_dir
    mount = {"name": "keys", "mountPath": keys_directory, "readOnly": True}
    assert mount in get_container(deployment)["volumeMounts"]
    assert {"name": "keys", "secret": API_KEYS} in get_pod_spec(deployment)["volumes"]


def test_missing_optional_keys_secret_still_requires_authentication(tmp_path):
    secret = {"secretKeyRef": {"name": "gone", "key": "list", "optional": True}}
    env = [{"name": "OPENAI_API_KEYS", "valueFrom": secret}]
    deployment = build_model_objects(env=env, **LOAD_BALANCER)["Deployment"]
    settings = read_settings([], get_env_values(deployment))
    mounted = {mount["mountPath"]: tmp_path for mount in get_container(deployment)["volumeMounts"]}
    assert ApiKeyStore(settings.api_keys, mounted.get(settings.api_keys_dir)).is_required


@pytest.mark.parametrize(
    ("exposure", "port"),
    [
        ({}, 8501),
        (LOAD_BALANCER, 8502),
        ({"service": {"type": "NodePort"}}, 8502),
        (INGRESS, 8502),
        (HTTP_ROUTE, 8502),
    ],
)
@parametrize_backend
def test_exposed_service_targets_public_port(backend, exposure, port):
    objects = backend.build_objects(apiKeys=API_KEYS, **exposure)
    assert objects["Service"]["spec"]["ports"][0]["port"] == 8501
    assert resolve_target_port(objects, backend.build_pod(apiKeys=API_KEYS)) == port


def test_ingress_routes_only_api_paths():
    ingress = {
        "host": "llm.example",
        "path": "/team/qwen/",
        "className": "nginx",
        "tlsSecretName": "tls",
        "annotations": {"nginx.ingress.kubernetes.io/proxy-read-timeout": "60"},
    }
    manifest = build_model_objects(apiKeys=API_KEYS, ingress=ingress)["Ingress"]
    spec, annotations = manifest["spec"], manifest["metadata"]["annotations"]
    (rule,) = spec["rules"]
    assert [path["path"] for path in rule["http"]["paths"]] == [
        f"/team/qwen/{name}" for name in ("v1", *NON_V1_ROUTES)
    ]
    assert (rule["host"], spec["ingressClassName"]) == ("llm.example", "nginx")
    assert spec["tls"] == [{"hosts": ["llm.example"], "secretName": "tls"}]
    assert annotations["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    assert annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"] == "60"


@pytest.mark.parametrize(("prefix", "pages"), [("/", ["/"]), ("/qwen", ["/qwen/", "/qwen"])])
def test_ingress_routes_playground_when_enabled(prefix, pages):
    ingress = {"host": "llm.example", "path": prefix, "playground": True}
    (rule,) = build_model_objects(apiKeys=API_KEYS, ingress=ingress)["Ingress"]["spec"]["rules"]
    prefixes = [pages[0] + name for name in ("v1", "playground")]
    exact_paths = [*pages, *(pages[0] + name for name in NON_V1_ROUTES)]
    routes = {path["path"]: path["pathType"] for path in rule["http"]["paths"]}
    assert routes == dict.fromkeys(prefixes, "Prefix") | dict.fromkeys(exact_paths, "Exact")


@pytest.mark.parametrize("options", [{}, {"path": "/team/qwen/", "playground": True}])
def test_http_route_matches_the_paths_of_an_ingress(options):
    objects = build_model_objects(
        apiKeys=API_KEYS, ingress=INGRESS["ingress"] | options, httpRoute=PARENT_REFS | options
    )
    (ingress_rule,), (rule,) = (objects[kind]["spec"]["rules"] for kind in ("Ingress", "HTTPRoute"))
    assert [match["path"] for match in rule["matches"]] == [
        {"type": path["pathType"].replace("Prefix", "PathPrefix"), "value": path["path"]}
        for path in ingress_rule["http"]["paths"]
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"request": "0s"}),
        ({"requestTimeout": "1h30m"}, {"request": "1h30m"}),
        ({"requestTimeout": ""}, None),
    ],
)
def test_http_route_disables_the_request_timeout_by_default(options, expected):
    route = build_model_objects(apiKeys=API_KEYS, httpRoute=PARENT_REFS | options)["HTTPRoute"]
    assert route["spec"]["rules"][0].get("timeouts") == expected


@pytest.mark.parametrize("exposure", [LOAD_BALANCER, INGRESS, HTTP_ROUTE])
def test_exposed_custom_command_targets_router_public_port(exposure):
    spec = {"command": ["vllm"], "apiKeys": API_KEYS, **exposure}
    objects = RouterBackend.build_objects([router := RouterBackend.build_pod(**spec)], **spec)
    assert is_exposed(objects)
    assert resolve_target_port(objects, router) == 8502


def test_custom_command_without_router_targets_container_port():
    custom = {"command": ["vllm"], "port": 8000, "router": NO_ROUTER}
    assert (
        resolve_target_port(
            build_model_objects(allowAnonymous=True, **INGRESS, **custom), build_pod(**custom)
        )
        == 8000
    )


@pytest.mark.parametrize("exposure", [LOAD_BALANCER, INGRESS, HTTP_ROUTE])
@parametrize_backend
def test_exposure_is_deferred_while_pod_without_keys_is_active(backend, exposure):
    old, new = backend.build_pod(), backend.build_pod(apiKeys=API_KEYS)
    deferred = backend.build_objects([old, new], apiKeys=API_KEYS, **exposure)
    assert not is_exposed(deferred)
    assert resolve_target_port(deferred, old) == resolve_target_port(deferred, new) == 8501

    evicted = old | {"status": {"phase": "Failed"}}
    assert is_exposed(backend.build_objects([evicted, new], apiKeys=API_KEYS, **exposure))


@pytest.mark.parametrize("exposure", [LOAD_BALANCER, INGRESS, HTTP_ROUTE])
@parametrize_backend
def test_exposed_service_stays_exposed_and_excludes_pods_without_keys(backend, exposure):
    live = list(backend.build_objects(apiKeys=API_KEYS, **exposure).values())
    objects = backend.build_objects([backend.build_pod()], live, apiKeys=API_KEYS, **exposure)
    assert is_exposed(objects)
    assert resolve_target_port(objects, backend.build_pod()) is None


@pytest.mark.parametrize("command", [[], ["vllm"]])
def test_load_balancer_is_deferred_until_pods_have_public_port(command):
    custom = build_pod(command=["vllm"])
    objects = DirectBackend.build_objects(
        [custom], command=command, allowAnonymous=True, **LOAD_BALANCER
    )
    assert not is_exposed(objects)
    assert resolve_target_port(objects, custom) == 8501


def test_service_selects_only_rank_zero_while_node_count_changes():
    def build_rank_pod(rank):
        template = build_model_objects(nodes=2)["StatefulSet"]["spec"]["template"]
        template["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = rank
        return template

    pods = [build_pod(), build_rank_pod("0"), build_rank_pod("1")]
    for nodes in (1, 2):
        for objects in (
            DirectBackend.build_objects(pods, nodes=nodes),
            build_router_objects_by_kind(nodes=nodes),
        ):
            assert [resolve_target_port(objects, pod) for pod in pods] == [8501, 8501, None]


def test_pdb_allows_one_eviction_and_is_omitted_for_single_replica():
    pdb_spec = build_model_objects(replicas=2)["PodDisruptionBudget"]["spec"]
    assert pdb_spec["maxUnavailable"] == 1
    assert pdb_spec["selector"]["matchLabels"].items() <= build_pod()["metadata"]["labels"].items()
    assert "PodDisruptionBudget" not in build_model_objects(replicas=1)
    assert "PodDisruptionBudget" in build_model_objects(autoscaling={"maxReplicas": 2})
    assert "PodDisruptionBudget" not in build_router_objects_by_kind(router={"replicas": 1})
