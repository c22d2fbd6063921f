"""Evaluates the KeyLimitsIgnored condition. Only the routers know the API keys' names."""

from collections.abc import Set

from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.diagnosis.result import ConditionFields


def evaluate_key_limits(
    service: PartialLLMService, unknown_key_names: Set[str]
) -> ConditionFields | None:
    """Return the condition, or None if no name in the spec is among `unknown_key_names`."""
    if not (isinstance(service, LLMService) and (limits := service.spec.router.limits)):
        return None
    # An outdated router still reports a name that the spec has corrected.
    if not (names := sorted(limits.overrides.keys() & unknown_key_names)):
        return None
    spec = service.spec
    if not spec.api_keys:
        hint = "Keys in OPENAI_API_KEYS are named key-1, key-2…, and a keyless client anonymous."
    elif spec.pool:
        hint = f"Name an entry of the pool's Secret, without `{service.metadata.name}.`."
    else:
        hint = f"Name an entry of the Secret {spec.api_keys.secret_name}."
    message = (
        f"spec.router.limits.keys has no effect for {', '.join(names)}: no API key has that name. "
        f"{hint}"
    )
    return "True", "UnknownKeyName", message
