"""The rules for an LLMService with `spec.pool`. They reject each field that a pool decides."""

from operator import attrgetter

from pydantic.alias_generators import to_camel

from llm_core.contracts.container import PORT
from llm_operator.api.model_source import SOURCE_FIELDS
from llm_operator.api.schema import ValidationRule

_SET_ON_POOL = "set it on the LLMPool"
_OWN_PODS_FIX = "remove it, or give the service its own pods"


def _require_default(path: str, default: str | int | None, fix: str) -> ValidationRule:
    """Require the field at `path` to be unset, or `default` if the API server fills one in."""
    field, get_value = ".".join(map(to_camel, path.split("."))), attrgetter(path)
    literal = str(default).lower() if isinstance(default, int) else f"'{default}'"
    condition = f"!has(self.{field})" if default is None else f"self.{field} == {literal}"
    return ValidationRule(
        message=f"{field} cannot be set with pool; {fix}",
        cel=f"!has(self.pool) || {condition}",
        predicate=lambda spec: spec.pool is None or get_value(spec) == default,
    )


def _require_empty(name: str, fix: str) -> ValidationRule:
    field = to_camel(name)
    return ValidationRule(
        message=f"{field} cannot be set with pool; {fix}",
        cel=f"!has(self.pool) || !has(self.{field}) || size(self.{field}) == 0",
        predicate=lambda spec: spec.pool is None or not getattr(spec, name),
    )


_CEL_HAS_SOURCE = " || ".join(f"has(self.model.{to_camel(source)})" for source in SOURCE_FIELDS)
_DEFAULTS_SET_ON_POOL = {
    "image": "angel-vllm",
    "gpu": None,
    "replicas": 1,
    "autoscaling": None,
    "resources": None,
    "pod_template": None,
    "router.replicas": 2,
    "router.wait_seconds": 300,
    "rollout.strategy": "Auto",
    "rollout.drain_seconds": 120,
}
_UNSUPPORTED_DEFAULTS = {"nodes": 1, "port": PORT, "router.enabled": True, "router.fallback": None}

POOL_RULES = (
    ValidationRule(
        message="in model, set exactly one of cfs, goosefs, pvc, hostPath, huggingface, s3, "
        "modelscope and oci, or set pool",
        cel=f"has(self.pool) || {_CEL_HAS_SOURCE}",
        predicate=lambda spec: (
            spec.pool or any(getattr(spec.model, name) for name in SOURCE_FIELDS)
        ),
    ),
    ValidationRule(
        message="pool cannot be added, changed or removed; create another service",
        cel="has(self.pool) ? has(oldSelf.pool) && self.pool == oldSelf.pool : !has(oldSelf.pool)",
        predicate=lambda _: True,  # only an update can violate it
    ),
    *(
        _require_default(f"model.{source}", None, "model.path is within the pool's storage")
        for source in SOURCE_FIELDS
    ),
    *(_require_default(*item, _SET_ON_POOL) for item in _DEFAULTS_SET_ON_POOL.items()),
    _require_empty("env_from", _SET_ON_POOL),
    _require_empty("args", "use each flag's variable in env"),
    *(_require_default(*item, _OWN_PODS_FIX) for item in _UNSUPPORTED_DEFAULTS.items()),
    _require_empty("command", _OWN_PODS_FIX),
)
