"""Validates a pool and a pooled service, beyond their schemas."""

from llm_core.contracts.model_pool import MAX_DESCRIPTOR_LENGTH
from llm_core.settings.table import SETTING_INFO
from llm_operator.api.llmpool import LLMPool
from llm_operator.api.llmservice import LLMService
from llm_operator.config import OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.pool import POOL_POD_SETTINGS
from llm_operator.manifests.pooled_service import (
    SETTINGS_BY_VARIABLE,
    build_pooled_model,
    to_standalone_service,
)
from llm_operator.manifests.runtime_settings import (
    ResolvedService,
    get_min_gpu_count,
    to_env_variables,
)
from llm_operator.validation.checks import validate_service

_SERVICE_SETTINGS = (
    "model_path",
    "model_id",
    "base_model_path",
    "adapter",
    "adapters_file",
    "api_keys",
    "api_keys_dir",
)
_POOL_WORDING = {
    "spec.model": "spec.storage",
    "spec.env or spec.args": "spec.env",
    ", or set spec.router.enabled to false": "",
    ", and spread the model over machines with spec.nodes": "",
    "`llmservice restart ": "`llmservice restart pool/NAME ",
    "`llmservice restart`": "`llmservice restart pool/NAME`",
}
_PLACEHOLDER_FINGERPRINT = "0" * 16


def reword_for_pool(message: str) -> str:
    """Replace a service's fields and commands in `message` with a pool's."""
    for service_text, pool_text in _POOL_WORDING.items():
        message = message.replace(service_text, pool_text)
    return message


def validate_pool_workload(
    workload: LLMService, config: OperatorConfig, context: BuildContext
) -> ResolvedService:
    """Return a pool's internal service with its settings resolved, or raise SpecError."""
    names = [variable.name for variable in workload.spec.env]
    for variable in (SETTING_INFO[name].env_var for name in _SERVICE_SETTINGS):
        if variable in names:
            raise SpecError(
                f"spec.env: {variable} belongs to one service; remove it, and set the model and "
                "its keys on each LLMService"
            )
    for variable in to_env_variables(POOL_POD_SETTINGS):
        if names.count(variable) > 1:
            raise SpecError(f"spec.env: {variable} is set by the operator; remove it")
    return validate_service(workload, config, context)


def validate_pooled_spec(service: LLMService) -> None:
    """Raise SpecError if no pool could serve `service`."""
    for variable in service.spec.env:
        if variable.name not in SETTINGS_BY_VARIABLE:
            raise SpecError(
                f"spec.env: {variable.name} cannot be set with pool; remove it, or set it on the "
                f"LLMPool. A pooled service may set {', '.join(SETTINGS_BY_VARIABLE)}"
            )
        if variable.value_from or "$(" in (variable.value or ""):
            raise SpecError(
                f"spec.env: with pool, no pod resolves the reference in {variable.name}; "
                "set a literal value"
            )
    length = len(build_pooled_model(service, "", _PLACEHOLDER_FINGERPRINT).descriptor)
    if length > MAX_DESCRIPTOR_LENGTH:
        raise SpecError(
            f"spec.model and spec.env: the paths and values take {length} characters, and a pool "
            f"accepts {MAX_DESCRIPTOR_LENGTH}; shorten them"
        )


def validate_pooled_service(
    service: LLMService, pool: LLMPool, config: OperatorConfig
) -> ResolvedService:
    """Return `service` as preflight checks it, on a pod like the pool's, or raise SpecError."""
    validate_pooled_spec(service)
    keys, secret_name = service.spec.api_keys, pool.keys_secret_name
    if keys and keys.secret_name != secret_name:
        raise SpecError(
            f"spec.apiKeys.secretName: the pool's routers cannot read {keys.secret_name}; set it "
            f"to {secret_name}, and add each key to that Secret as {service.metadata.name}.OWNER"
        )
    standalone = validate_service(to_standalone_service(service, pool), config, BuildContext())
    if (gpu := standalone.spec.gpu) and not gpu.count:  # preflight must not choose a larger count
        gpu = gpu.model_copy(update={"count": get_min_gpu_count(standalone.spec)})
        spec = standalone.spec.model_copy(update={"gpu": gpu})
        return standalone.model_copy(update={"spec": spec})
    return standalone
