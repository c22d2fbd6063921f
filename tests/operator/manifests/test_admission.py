"""A real API server admits the child objects of every valid LLMService."""

import json
import operator
import ssl
import uuid
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import yaml
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from llm_core.http.tls import disable_strict_verification
from llm_operator.api.crd import build_root_schema
from llm_operator.api.llmservice import LLM_SERVICE_VALIDATOR
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import get_kind
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.metadata import is_router_object
from tests.operator.manifest_builders import build_llm_service, build_objects, parse_service
from tests.support.paths import REPOSITORY_ROOT

SPEC_SCHEMA = build_root_schema()["properties"]["spec"]
# integration/test_pools.py applies the pool's example.
EXAMPLES = sorted(
    {*(REPOSITORY_ROOT / "examples").glob("*.yaml")} - {REPOSITORY_ROOT / "examples/pool.yaml"}
)
TEXT = st.text(max_size=8) | st.sampled_from(["$(A)", "a: b\n- c", "{{ x }}"])


def build_strategy(schema, *forced_fields, exclude=()):
    """Generate values for `schema`, ignoring CEL rules. `forced_fields` are always present."""
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    match schema["type"]:
        case "boolean":
            return st.booleans()
        case "integer":
            return st.integers(schema["minimum"], schema["maximum"])
        case "string":
            text = st.from_regex(schema["pattern"], fullmatch=True) if "pattern" in schema else TEXT
            return text.filter(lambda text: len(text) <= schema.get("maxLength", 63))
        case "array":
            return st.lists(build_strategy(schema["items"]), min_size=1, max_size=2)
    if "properties" not in schema:
        entries = schema["additionalProperties"]
        keys = st.from_regex(r"([a-z]\.io/)?[A-Z]([-_.a-z]{61}0)?", fullmatch=True)
        return st.dictionaries(
            keys, build_strategy(entries) if "pattern" in entries else TEXT, max_size=2
        )
    fields = {
        name: build_strategy(part)
        for name, part in schema["properties"].items()
        if name not in exclude
    }
    required = {
        name: fields.pop(name)
        for name in (*schema.get("required", ()), *forced_fields)
        if name not in exclude
    }
    return st.fixed_dictionaries(required, optional=fields)


def build_model_strategy():
    schema = SPEC_SCHEMA["properties"]["model"]
    fields, bucket = schema["properties"], ("bucket", "url", "secretName")
    names = ("cfs", "pvc", "huggingface", "s3", "modelscope", "oci")
    sources = {name: build_strategy(fields[name]) for name in names}
    sources["hostPath"] = build_strategy(fields["hostPath"]).map(
        lambda host_path: {"path": "/" + host_path["path"]}
    )
    sources["goosefs"] = st.one_of(
        build_strategy(fields["goosefs"], *bucket, exclude=["masters"]),
        build_strategy(fields["goosefs"], "masters", exclude=bucket),
    )
    source = st.one_of(
        st.fixed_dictionaries({name: strategy}) for name, strategy in sources.items()
    )
    return st.builds(operator.or_, source, build_strategy(schema, exclude=sources))


def build_router_strategy():
    schema = SPEC_SCHEMA["properties"]["router"]
    fallback = schema["properties"]["fallback"]
    hosted = build_strategy(fallback["properties"]["hosted"], "keySecretRef")
    fallbacks = build_strategy(fallback, "service", exclude=["hosted"]) | st.builds(
        dict, hosted=hosted
    )
    forced_fields = st.fixed_dictionaries({}, optional={"fallback": fallbacks})
    enabled_router = st.builds(
        operator.or_, build_strategy(schema, exclude=["enabled", "fallback"]), forced_fields
    )
    return st.one_of(enabled_router, enabled_router, build_strategy(schema))


def build_resource_strategy():
    # Container fields are passed through unvalidated: the API server validates them.
    passthrough_fields = ("image", "env", "envFrom", "args", "resources")
    # These need other objects: integration/test_pools.py and test_http_route.py cover them.
    dependent_fields = ("pool", "httpRoute")
    forced_fields = {
        "model": build_model_strategy(),
        "replicas": st.integers(0, 2),
        "nodes": st.integers(1, 2),
        "allowAnonymous": st.sampled_from([True, True, False]),
        "router": build_router_strategy(),
        "command": st.sampled_from([[], [], ["run"], ["vllm", "serve"]]),
        "podTemplate": build_strategy(SPEC_SCHEMA["properties"]["podTemplate"], exclude=["spec"]),
    }
    bounds = {"minReplicas": st.integers(0, 2), "maxReplicas": st.integers(1, 3)}
    scaling = st.builds(
        operator.or_,
        build_strategy(SPEC_SCHEMA["properties"]["autoscaling"]),
        st.fixed_dictionaries(bounds),
    )
    return st.builds(
        lambda name, overridden_fields, other_fields: build_llm_service(
            name, **overridden_fields, **other_fields
        ),
        st.from_regex(r"[a-z]([-a-z0-9]{0,9}[a-z0-9]|[-a-z]{61}0)?", fullmatch=True),
        st.fixed_dictionaries(forced_fields, optional={"autoscaling": scaling}),
        build_strategy(
            SPEC_SCHEMA,
            exclude=(*forced_fields, *passthrough_fields, "autoscaling", *dependent_fields),
        ),
    )


class DryRunClient:
    """Sends dry-run requests directly to the API server, since kubectl is too slow."""

    def __init__(self, installation):
        control_plane = installation.control_plane
        self.url = f"https://{control_plane.address}:{control_plane.port}"
        self.tls = disable_strict_verification(
            ssl.create_default_context(cafile=control_plane.ca_certificate)
        )
        self.tls.load_cert_chain(control_plane.directory / "admin.pem")
        self.namespace = installation.kubectl.create_namespace().namespace
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.restricted = installation.kubectl.create_namespace(**restricted).namespace

    def get_rejection(self, manifest, namespace=None):
        path = get_kind(manifest).build_path(namespace or self.namespace)
        request = Request(
            f"{self.url}{path}?dryRun=All&fieldValidation=Strict",
            json.dumps(manifest).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            urlopen(request, context=self.tls, timeout=60).close()
        except HTTPError as error:
            return json.load(error)["message"]
        return None

    def iter_rejections(self, resource, context):
        """Yield the rejection, or None, for each child and for its pod at the restricted level."""
        service = parse_service(resource, namespace=self.namespace, uid=str(uuid.uuid4()))
        model_namespace = None if service.spec.model.host_path else self.restricted
        for manifest in build_objects(service, OperatorConfig(), context):
            yield self.get_rejection(manifest)
            if template := manifest.get("spec", {}).get("template"):
                metadata = template["metadata"] | {"name": "a"}
                pod = {**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata}
                # A dry run does not create the router's ServiceAccount.
                pod["spec"] = pod["spec"] | {"serviceAccountName": "default"}
                yield self.get_rejection(
                    pod, self.restricted if is_router_object(pod) else model_namespace
                )


@pytest.fixture(scope="module")
def dry_run_client(_control_plane):
    return DryRunClient(_control_plane)


def is_valid(resource):
    try:
        LLM_SERVICE_VALIDATOR.validate_python(resource)
    except ValidationError:
        return False
    return True


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_api_server_admits_every_example_and_its_children(dry_run_client, example):
    resource = yaml.safe_load(example.read_text())
    assert dry_run_client.get_rejection(resource) is None
    assert set(dry_run_client.iter_rejections(resource, BuildContext())) == {None}


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(resource=build_resource_strategy(), has_cfs_driver=st.booleans())
def test_api_server_admits_children_of_any_valid_resource(dry_run_client, resource, has_cfs_driver):
    rejection = dry_run_client.get_rejection(resource)
    if "Duplicate value" not in (rejection or ""):  # only the API server checks list keys
        assert is_valid(resource) == (rejection is None), rejection
    assume(rejection is None)
    assert set(
        dry_run_client.iter_rejections(resource, BuildContext(has_cfs_driver=has_cfs_driver))
    ) == {None}
