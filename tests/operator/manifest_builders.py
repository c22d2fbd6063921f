"""Builders of LLMService resources and their manifests, for tests."""

from pathlib import Path

from pydantic import TypeAdapter
from typer.main import get_command

from llm_cli.main import app
from llm_operator.api.container import EnvVar
from llm_operator.api.env_expansion import expand_env_and_args
from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import PodSizing
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import LLM_SERVICE
from llm_operator.manifests.children import build_children
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.metadata import is_router_object
from llm_operator.manifests.pod import build_pod_template
from llm_operator.manifests.runtime_settings import resolve_service
from llm_operator.validation.checks import validate_service

RELEASED_FIXTURES_DIRECTORY = Path(__file__).with_name("released")
SERVICE_NAME = "demo"
REGISTRY = "registry.example/llm"
PVC_SOURCE = {"pvc": {"claimName": "models"}}
API_KEYS = {"secretName": "keys"}
NO_ROUTER = {"enabled": False}
UID = "0b5e7c1e-7f0a-4a55-9d6b-3f1c2a9e8d47"


def build_llm_service(name=SERVICE_NAME, /, **spec):
    model = {**PVC_SOURCE, "path": "/chat/7b"}
    return {**LLM_SERVICE.type_meta, "metadata": {"name": name}, "spec": {"model": model, **spec}}


def build_env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def parse_unresolved_service(resource, **metadata):
    """Parse `resource` with the UID that the API server would assign."""
    metadata = {"uid": UID, **resource["metadata"], **metadata}
    return LLMService.model_validate(resource | {"metadata": metadata})


def parse_service(resource, **metadata):
    return resolve_service(parse_unresolved_service(resource, **metadata))


def build_objects(service, config=None, context=None, sizing=None):
    config, context = config or OperatorConfig(), context or BuildContext()
    service = validate_service(service, config, context)
    return build_children(
        service, config, build_pod_template(service, config, sizing or PodSizing()), context
    )


def build_model_objects(config=None, context=None, sizing=None, **spec):
    """Return a spec's child objects by kind, excluding the router's."""
    objects = build_objects(
        parse_unresolved_service(build_llm_service(**spec)), config, context, sizing
    )
    return {manifest["kind"]: manifest for manifest in objects if not is_router_object(manifest)}


def build_router_objects_by_kind(config=None, context=None, **spec):
    objects = build_objects(parse_unresolved_service(build_llm_service(**spec)), config, context)
    return {manifest["kind"]: manifest for manifest in objects if is_router_object(manifest)}


def get_pod_spec(deployment):
    return deployment["spec"]["template"]["spec"]


def get_container(deployment):
    return get_pod_spec(deployment)["containers"][0]


def get_env_values(deployment):
    """Return the env variables that have a literal value."""
    return {var["name"]: var["value"] for var in get_container(deployment)["env"] if "value" in var}


def parse_gateway_options(deployment):
    """Expand the container's args as the kubelet does, and parse them with the real CLI."""
    container = get_container(deployment)
    env = TypeAdapter(list[EnvVar]).validate_python(container.get("env", []))
    (program, command, *arguments) = expand_env_and_args(
        env, [*container["command"], *container["args"]]
    )[1]
    assert program == "llmservice"
    return get_command(app).commands[command].make_context(command, arguments).params
