"""The credentials in a model pod's template."""

from llm_core.settings import read_settings
from llm_operator.config import OperatorConfig
from llm_operator.kube.accessors import get_name
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.tokens import build_token_objects, derive_router_token
from tests.operator.manifest_builders import build_env, build_llm_service, parse_service


def build_group(uid, **spec):
    service = parse_service(build_llm_service(nodes=2, **spec))
    return service.model_copy(update={"metadata": service.metadata.model_copy(update={"uid": uid})})


def read_pod_settings(service):
    env = build_pod_template(service, OperatorConfig())["spec"]["containers"][0]["env"]
    return read_settings([], {variable["name"]: variable["value"] for variable in env})


def read_group_secret(service):
    secret = read_pod_settings(service).group_secret
    return secret and secret.get_secret_value()


def test_group_secret_is_unique_to_the_service_and_differs_from_the_router_token():
    first, second = build_group("first"), build_group("second")
    router_token = derive_router_token(first.metadata)
    assert len({read_group_secret(first), read_group_secret(second), router_token}) == 3


def test_group_secret_is_not_derived_without_a_uid():
    assert read_group_secret(build_group("")) is None


def test_group_secret_in_env_takes_precedence():
    assert read_group_secret(build_group("uid", env=build_env(GROUP_SECRET="s" * 16))) == "s" * 16


def test_runtime_reads_the_token_from_the_config_map():
    service = build_group("uid")
    template = build_pod_template(service, OperatorConfig())
    (config_map,) = build_token_objects(service.metadata, [template], "token-value")
    pod = template["spec"]
    volume, mount = pod["volumes"][-1], pod["containers"][0]["volumeMounts"][-1]
    assert volume == {"name": mount["name"], "configMap": {"name": get_name(config_map)}}
    files = {f"{mount['mountPath']}/{name}": text for name, text in config_map["data"].items()}
    assert files == {read_pod_settings(service).router_token_file: "token-value"}


def test_template_that_mounts_the_annotation_gets_no_config_map():
    service = build_group("uid")
    template = build_pod_template(service, OperatorConfig())
    volumes = template["spec"]["volumes"]
    volumes[-1] = {"name": volumes[-1]["name"], "downwardAPI": {}}
    assert build_token_objects(service.metadata, [template], "token-value") == []
