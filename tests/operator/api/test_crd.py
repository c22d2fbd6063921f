"""The resource's schema, as pydantic and a real API server each enforce it."""

from functools import partial, reduce

import pytest
import yaml
from pydantic import ValidationError

from llm_operator.api.crd import build_root_schema, render_crd
from llm_operator.api.llmservice import LLM_SERVICE_VALIDATOR
from llm_operator.api.reference import render_reference
from llm_operator.api.schema import format_validation_error
from llm_operator.kube.kinds import LLM_POOL, LLM_USAGE
from tests.operator.manifest_builders import (
    API_KEYS,
    NO_ROUTER,
    PVC_SOURCE,
    SERVICE_NAME,
    build_env,
    build_llm_service,
)
from tests.support.paths import CHART_DIRECTORY, REPOSITORY_ROOT
from tests.support.shell import SetupError

validate_resource = LLM_SERVICE_VALIDATOR.validate_python
SECRET = {"secretKeyRef": {"name": "keys", "key": "first"}}
BUCKET = {"bucket": "m-125", "url": "https://cos.ap-beijing.myqcloud.com", "secretName": "cos"}
LOAD_BALANCER = {"type": "LoadBalancer"}
INGRESS = {"host": "llm.example"}
HTTP_ROUTE = {"parentRefs": [{"name": "public"}]}
ONE_SOURCE_MESSAGE = (
    "set exactly one of cfs, goosefs, pvc, hostPath, huggingface, s3, modelscope and oci"
)
NO_API_KEYS_MESSAGE = "LoadBalancer requires API keys"
HOSTED = {"modelName": "gpt-4o", "keySecretRef": {"name": "openai"}}


def build_with_source(name, **fields):
    return build_llm_service(model={name: fields})


def build_anonymous_service(**spec):
    return build_llm_service(allowAnonymous=True, **spec)


def build_with_fallback(**fallback):
    return build_llm_service(apiKeys=API_KEYS, router={"fallback": fallback})


INVALID_RESOURCES = {
    "two sources": (
        build_llm_service(model={**PVC_SOURCE, "hostPath": {"path": "/models"}}),
        ONE_SOURCE_MESSAGE,
    ),
    "no source": (build_llm_service(model={"path": "7b"}), ONE_SOURCE_MESSAGE),
    **{
        f"{field} with pool": (
            build_llm_service(**{"pool": "a10", "model": {"path": "7b"}} | spec),
            f"{field} cannot be set with pool",
        )
        for field, spec in {
            "model.pvc": {"model": PVC_SOURCE},
            "gpu": {"gpu": {}},
            "replicas": {"replicas": 2},
            "image": {"image": "angel-deepspeed"},
            "args": {"args": ["--seed=1"]},
            "router.enabled": {"router": {"enabled": False}},
            "router.fallback": {"router": {"fallback": {"service": "other"}}},
        }.items()
    },
    **{
        f"canary with {name}": (
            build_llm_service(**spec | {"rollout": {"canary": {"steps": steps}} | rollout}),
            message,
        )
        for name, (steps, rollout, spec, message) in {
            "no steps": ([], {}, {}, "canary.steps"),
            "falling weights": ([{"weight": 50}, {"weight": 10}], {}, {}, "must not be lower"),
            "no router": ([{"weight": 10}], {}, {"router": NO_ROUTER}, "canary needs routers"),
            "two nodes": ([{"weight": 10}], {}, {"nodes": 2}, "does not support nodes"),
            "one pod": ([{"weight": 10}], {"strategy": "InPlace"}, {}, "needs 2 replicas"),
        }.items()
    },
    "leading ..": (
        build_llm_service(model={**PVC_SOURCE, "path": "../7b"}),
        "must not contain '..'",
    ),
    "trailing ..": (
        build_llm_service(model={**PVC_SOURCE, "path": "7b/.."}),
        "must not contain '..'",
    ),
    "host ..": (
        build_llm_service(model={"hostPath": {"path": "/a/../b"}}),
        "must not contain '..'",
    ),
    "relative host path": (
        build_llm_service(model={"hostPath": {"path": "a"}}),
        "must start with '/'",
    ),
    "dotted name": (build_llm_service("qwen2.5"), "the name becomes a Service's"),
    "digit first": (build_llm_service("7b"), "the name becomes a Service's"),
    "long name": (build_llm_service("a" * 64), "the name becomes a Service's"),
    "two values": (
        build_llm_service(env=[{"name": "A", "value": "1", "valueFrom": SECRET}]),
        "set value or valueFrom, not both",
    ),
    "empty envFrom": (
        build_llm_service(envFrom=[{}]),
        "set exactly one of secretRef and configMapRef",
    ),
    "unquoted number": (build_llm_service(env=[{"name": "TP", "value": 2}]), "value"),
    "no GPUs": (build_llm_service(gpu={"count": 0}), "spec.gpu.count"),
    "GPU type with a space": (build_llm_service(gpu={"type": "NVIDIA A10"}), "spec.gpu.type"),
    "negative replicas": (build_llm_service(replicas=-1), "spec.replicas"),
    "bad quantity": (build_llm_service(resources={"limits": {"memory": "4GB"}}), "limits.memory"),
    "unknown field": (build_llm_service(replica=2), "spec.replica"),
    "bad quantization": (
        build_llm_service(env=build_env(QUANTIZATION="int8")),
        "QUANTIZATION must be none, ifq, ifq_nf4, fp8, smoothquant or auto",
    ),
    "base ..": (build_llm_service(model={**PVC_SOURCE, "basePath": ".."}), "must not contain '..'"),
    "adapter named model": (
        build_llm_service(model={**PVC_SOURCE, "adapters": [{"name": "model", "path": "a"}]}),
        "give the adapter another name",
    ),
    "mount option in a host": (build_with_source("cfs", host="a,vers=2"), "cfs.host"),
    "mount option in an fsid": (build_with_source("cfs", host="a", fsid="a,rw"), "cfs.fsid"),
    "export ..": (build_with_source("cfs", host="a", path="/.."), "must not contain '..'"),
    "turbo with no fsid": (build_with_source("cfs", host="a", turbo=True), "turbo needs an fsid"),
    "shell text in a path": (build_with_source("goosefs", **BUCKET, path="/a;b"), "goosefs.path"),
    "line break in a bucket": (
        build_with_source("goosefs", **BUCKET | {"bucket": "m-1\n"}),
        "goosefs.bucket",
    ),
    "foreign endpoint": (
        build_with_source("goosefs", **BUCKET | {"url": "https://a.example"}),
        "goosefs.url",
    ),
    "Java option in a master": (
        build_with_source("goosefs", masters=["a:1 -Xmx1g"]),
        "goosefs.masters",
    ),
    "bare bucket": (
        build_with_source("goosefs", bucket="m-125"),
        "bucket, url and secretName must be set together",
    ),
    "flag for a hub id": (build_with_source("huggingface", id="--help"), "huggingface.id"),
    "LoadBalancer without keys": (build_llm_service(service=LOAD_BALANCER), NO_API_KEYS_MESSAGE),
    "ingress without keys": (build_llm_service(ingress=INGRESS), NO_API_KEYS_MESSAGE),
    "httpRoute without keys": (build_llm_service(httpRoute=HTTP_ROUTE), NO_API_KEYS_MESSAGE),
    "httpRoute without a parent": (
        build_anonymous_service(httpRoute={"parentRefs": []}),
        "httpRoute.parentRefs",
    ),
    "httpRoute prefix for a custom command": (
        build_anonymous_service(
            httpRoute=HTTP_ROUTE | {"path": "/a"}, command=["vllm"], router=NO_ROUTER
        ),
        "with no path prefix",
    ),
    "empty list of keys": (
        build_llm_service(ingress=INGRESS, env=build_env(OPENAI_API_KEYS="")),
        NO_API_KEYS_MESSAGE,
    ),
    "keys that nothing checks": (
        build_llm_service(
            ingress=INGRESS, command=["vllm"], env=build_env(OPENAI_API_KEYS="k"), router=NO_ROUTER
        ),
        NO_API_KEYS_MESSAGE,
    ),
    "keys for a custom command": (
        build_llm_service(command=["vllm"], apiKeys=API_KEYS, router=NO_ROUTER),
        "only a router can check apiKeys",
    ),
    "a custom command's metrics": (
        build_anonymous_service(command=["vllm"], service=LOAD_BALANCER, router=NO_ROUTER),
        "/metrics",
    ),
    "v1 in a prefix": (
        build_anonymous_service(ingress=INGRESS | {"path": "/a/v1"}),
        "must not contain a v1 segment",
    ),
    "address for a host": (
        build_anonymous_service(ingress={"host": "10.0.0.1"}),
        "must be a DNS name",
    ),
    "bad annotation": (build_llm_service(service={"annotations": {"a b": ""}}), "each key must be"),
    "too many groups": (build_llm_service(nodes=2, replicas=257), "use at most 256"),
    "surging groups": (
        build_llm_service(nodes=2, rollout={"strategy": "Surge"}),
        "replaced in place",
    ),
    "too many groups at maxReplicas": (
        build_llm_service(nodes=2, autoscaling={"maxReplicas": 257}),
        "use at most 256",
    ),
    "no maxReplicas": (
        build_llm_service(autoscaling={"minReplicas": 0}),
        "autoscaling.maxReplicas",
    ),
    "bounds swapped": (
        build_llm_service(autoscaling={"minReplicas": 3, "maxReplicas": 2}),
        "must not exceed maxReplicas",
    ),
    "scaling with no router": (
        build_llm_service(autoscaling={"maxReplicas": 2}, router=NO_ROUTER),
        "load that routers report",
    ),
    **{
        f"{field} with no router": (
            build_anonymous_service(router=NO_ROUTER | {field: value}),
            "need a router",
        )
        for field, value in {"limits": {}, "fallback": {"service": "a"}, "shared": True}.items()
    },
    "no routers": (build_llm_service(router={"replicas": 0}), "router.replicas"),
    "zero rate limit": (
        build_llm_service(router={"limits": {"tokensPerMinute": 0}}),
        "tokensPerMinute",
    ),
    "override without a limit": (
        build_llm_service(router={"limits": {"keys": [{"name": "batch"}]}}),
        "set requestsPerMinute, tokensPerMinute or concurrentRequests",
    ),
    "shared without keys": (
        build_llm_service(router={"shared": True}),
        "hosted fallback requires API keys",
    ),
    "hosted fallback without keys": (
        build_llm_service(router={"fallback": {"hosted": HOSTED}}),
        "hosted fallback requires API keys",
    ),
    "two fallbacks": (
        build_with_fallback(service="a", hosted=HOSTED),
        "exactly one of service and hosted",
    ),
    "its own fallback": (build_with_fallback(service=SERVICE_NAME), "cannot be its own fallback"),
    "a provider with no key": (
        build_with_fallback(hosted={"modelName": "a"}),
        "key in keySecretRef",
    ),
    "a password in an address": (
        build_with_fallback(hosted=HOSTED | {"apiBase": "https://me:secret@a.example"}),
        "hosted.apiBase",
    ),
    "no project": (
        build_with_fallback(hosted=HOSTED | {"apiType": "vertex"}),
        "needs projectId and location",
    ),
    "a region in capitals": (
        build_with_fallback(hosted=HOSTED | {"location": "US-EAST5"}),
        "location",
    ),
    "no folderId": (
        build_with_fallback(hosted=HOSTED | {"apiType": "yandexgpt"}),
        "needs folderId",
    ),
}
VALID_RESOURCES = {
    "a custom command behind a router": build_llm_service(
        command=["vllm"], apiKeys=API_KEYS, service=LOAD_BALANCER
    ),
    "a provider with no need of a key": build_with_fallback(
        hosted={"modelName": "a", "apiBase": "http://a:80/v1"}
    ),
    "dots within a name": build_llm_service(model={**PVC_SOURCE, "path": "v1..2/...hidden"}),
    "the volume's root": build_llm_service(model=PVC_SOURCE),
    "longest name": build_llm_service("a" * 63),
    "a Secret's key": build_llm_service(env=[{"name": "KEY", "valueFrom": SECRET}]),
    "quantization by reference": build_llm_service(env=build_env(M="ifq", QUANTIZATION="$(M)")),
    "keys from a variable": build_llm_service(
        service=LOAD_BALANCER, env=[{"name": "OPENAI_API_KEYS", "valueFrom": SECRET}]
    ),
    "allowAnonymous": build_anonymous_service(service=LOAD_BALANCER),
    "a removal": build_llm_service(podTemplate={"spec": {"securityContext": {"runAsGroup": None}}}),
    "any pod field": build_llm_service(podTemplate={"spec": {"hostAliases": [{"ip": "10.0.0.1"}]}}),
    **{
        f"{example.name} {document['metadata']['name']}": document
        for example in sorted((REPOSITORY_ROOT / "examples").glob("*.yaml"))
        for document in yaml.safe_load_all(example.read_text())
        if document["kind"] == "LLMService"
    },
}


@pytest.mark.parametrize(
    ("path", "render"),
    [
        (REPOSITORY_ROOT / "crds/llmservices.yaml", render_crd),
        (CHART_DIRECTORY / "files/crd.yaml", render_crd),
        (REPOSITORY_ROOT / "docs/reference/resource.md", render_reference),
        (REPOSITORY_ROOT / "crds/llmpools.yaml", partial(render_crd, LLM_POOL)),
        (CHART_DIRECTORY / "files/pool-crd.yaml", partial(render_crd, LLM_POOL)),
        (REPOSITORY_ROOT / "crds/llmusages.yaml", partial(render_crd, LLM_USAGE)),
        (CHART_DIRECTORY / "files/usage-crd.yaml", partial(render_crd, LLM_USAGE)),
        (REPOSITORY_ROOT / "docs/reference/pool-resource.md", partial(render_reference, LLM_POOL)),
    ],
)
def test_generated_files_are_current(path, render):
    assert path.read_text() == render(), "run `make crds`"


def test_every_field_has_a_description():
    def iter_fields(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            yield f"{path}.{name}", field
            yield from iter_fields(field, f"{path}.{name}")

    fields = dict(iter_fields(build_root_schema(), ""))
    assert ".spec.env.valueFrom.secretKeyRef.key" in fields
    assert [path for path, field in fields.items() if not field.get("description")] == [".metadata"]


@pytest.mark.parametrize(
    ("resource", "expected_message"), INVALID_RESOURCES.values(), ids=INVALID_RESOURCES
)
def test_pydantic_and_api_server_reject_invalid_resource(installation, resource, expected_message):
    with pytest.raises(ValidationError) as pydantic_error:
        validate_resource(resource)
    with pytest.raises(SetupError) as api_server_error:
        installation.kubectl.apply(resource, "--dry-run=server")
    assert expected_message in format_validation_error(pydantic_error.value)
    assert expected_message in str(api_server_error.value)


@pytest.mark.parametrize("resource", VALID_RESOURCES.values(), ids=VALID_RESOURCES)
def test_pydantic_and_api_server_apply_same_defaults(installation, resource):
    arguments = ("create", "--filename=-", "--dry-run=server", "--output=yaml")
    stored = yaml.safe_load(installation.kubectl(*arguments, stdin=yaml.safe_dump(resource)))
    assert validate_resource(stored).spec == validate_resource(resource).spec


def test_api_server_rejects_duplicate_env_name(installation):
    resource = build_llm_service(env=[{"name": "TP", "value": "1"}, {"name": "TP", "value": "2"}])
    with pytest.raises(SetupError, match="Duplicate value"):
        installation.kubectl.apply(resource, "--dry-run=server")


def iter_bounded_fields(schema, path=()):
    for name, field in schema.get("properties", {}).items():
        if "maximum" in field:
            yield pytest.param((*path, name), field, id=".".join((*path, name)))
        yield from iter_bounded_fields(field, (*path, name))


@pytest.mark.parametrize(
    ("path", "field"), [*iter_bounded_fields(build_root_schema()["properties"]["spec"])]
)
def test_numeric_field_accepts_bounds_and_rejects_out_of_range(installation, path, field):
    def build_with_value(number):
        spec = {"autoscaling": {"minReplicas": 0, "maxReplicas": 10_000}}
        spec = spec if path[0] == "autoscaling" else {}
        if "canary" in path:
            spec = {"rollout": {"canary": {"steps": [{"weight": 10}]}}}
        reduce(lambda part, name: part.setdefault(name, {}), path[:-1], spec)[path[-1]] = number
        return build_llm_service(**{"replicas": 1, **spec})

    for number in (field["minimum"], field["maximum"]):
        validate_resource(build_with_value(number))
        installation.kubectl.apply(build_with_value(number), "--dry-run=server")
    for number in (field["minimum"] - 1, field["maximum"] + 1, 10**18):
        with pytest.raises(ValidationError, match=path[-1]):
            validate_resource(build_with_value(number))
        with pytest.raises(SetupError, match=path[-1]):
            installation.kubectl.apply(build_with_value(number), "--dry-run=server")
