"""Resolves the runtime settings that a service's pods will read."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import Field

from llm_core.contracts.container import PORT, PUBLIC_PORT
from llm_core.errors import SettingError
from llm_core.settings import Settings, read_settings
from llm_core.settings.table import SETTING_INFO, EngineName
from llm_core.sizing import fit
from llm_operator.api.env_expansion import expand_env_and_args
from llm_operator.api.llmservice import LLMService
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.errors import SpecError
from llm_operator.manifests.volumes import BASE_MODEL_PATH, get_adapter_mount_paths

API_KEYS_PATH = "/etc/llmservice/keys"

_ENGINES: tuple[EngineName, ...] = get_args(EngineName)


class ResolvedSpec(LLMServiceSpec):
    """A spec with its runtime settings, so that a reconcile parses them only once."""

    runtime_settings: Settings | None = Field(exclude=True)
    """None for a custom command. Excluded from dumps, and therefore from the spec hash."""


class ResolvedService(LLMService):
    spec: ResolvedSpec


def resolve_service(service: LLMService) -> ResolvedService:
    """Attach the runtime settings to `service`. Raise SpecError if they are invalid."""
    fields: dict[str, Any] = dict(service.spec)
    fields["runtime_settings"] = resolve_runtime_settings(service.spec)
    spec = ResolvedSpec.model_construct(**fields)
    return ResolvedService.model_construct(
        metadata=service.metadata, status=service.status, spec=spec
    )


def get_spec_field_settings(spec: LLMServiceSpec) -> dict[str, str]:
    """Return the runtime settings that spec fields determine, keyed by setting name."""
    adapters = get_adapter_mount_paths(spec.model)
    settings = {
        "base_model_path": BASE_MODEL_PATH if spec.model.base_path is not None else "",
        "adapter": ",".join(f"{name}={path}" for name, path in adapters.items()),
        "api_keys_dir": API_KEYS_PATH if spec.api_keys else "",
        "port": str(spec.port) if spec.port != PORT else "",
        "public_port": str(get_public_port(spec)),
    }
    return {name: value for name, value in settings.items() if value and spec.uses_runtime}


def to_env_variables(settings: Mapping[str, str]) -> dict[str, str]:
    return {SETTING_INFO[name].env_var: value for name, value in settings.items()}


def get_public_port(spec: LLMServiceSpec) -> int:
    """Return the port on which the runtime serves the API without /metrics."""
    return PUBLIC_PORT + 1 if spec.port == PUBLIC_PORT else PUBLIC_PORT


def resolve_runtime_settings(spec: LLMServiceSpec) -> Settings | None:
    """Parse the spec's runtime settings, or return None for a custom command.

    Values that only the kubelet can resolve count as unset.
    """
    if not spec.uses_runtime:
        return None
    user_env, args = expand_env_and_args(spec.env, [*spec.command[1:], *spec.args])
    multi_node_settings = (
        {"num_nodes": str(spec.nodes), "leader_host": "leader"} if spec.nodes > 1 else {}
    )
    environ = to_env_variables(get_spec_field_settings(spec) | multi_node_settings) | user_env

    errors = []
    # If the image name does not identify the engine, accept settings valid for either.
    for engine in [image_engine] if (image_engine := infer_engine(spec)) else _ENGINES:
        try:
            return read_settings(args, to_env_variables({"engine": engine}) | environ)
        except SettingError as error:
            errors.append(error)
    raise SpecError(f"spec.env or spec.args: {errors[0]}")


def infer_engine(spec: LLMServiceSpec) -> EngineName | None:
    name = spec.image.rpartition("/")[2]
    return next((engine for engine in _ENGINES if name.startswith(f"angel-{engine}")), None)


def get_min_gpu_count(spec: ResolvedSpec) -> int:
    """Return the minimum number of GPUs per pod that the settings require."""
    return fit.get_min_gpu_count(spec.runtime_settings) if spec.runtime_settings else 1
