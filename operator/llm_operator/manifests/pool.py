"""Resolves a pool into an internal service, so that its pods and routers are reconciled as one."""

from typing import Any

from llm_core.contracts.container import MODEL_PATH
from llm_operator.api.container import EnvVar
from llm_operator.api.llmpool import (
    LLMPool,
    PartialLLMPool,
    PoolWorkloadMeta,
    PoolWorkloadRouterSpec,
)
from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.model_source import ModelSpec
from llm_operator.api.spec import LLMServiceSpec, PodTemplatePatch
from llm_operator.manifests.metadata import get_pool_workload_name
from llm_operator.manifests.runtime_settings import to_env_variables
from llm_operator.manifests.tokens import ROUTER_TOKEN_ANNOTATION, derive_router_token

POOL_POD_SETTINGS = {"model_repository": MODEL_PATH}


def build_workload_metadata(pool: PartialLLMPool) -> PoolWorkloadMeta:
    fields = dict(pool.metadata) | {"name": get_pool_workload_name(pool.metadata.name)}
    return PoolWorkloadMeta(**fields, pool_name=pool.metadata.name)


def to_partial_workload(pool: PartialLLMPool) -> PartialLLMService:
    return PartialLLMService(metadata=build_workload_metadata(pool), status=pool.status)


def to_workload(pool: LLMPool) -> LLMService:
    """Return a service whose pods mount the pool's whole storage, and hold no model's settings."""
    spec, metadata = pool.spec, build_workload_metadata(pool)
    pool_env = [
        EnvVar(name=name, value=value)
        for name, value in to_env_variables(POOL_POD_SETTINGS).items()
    ]
    fields: dict[str, Any] = {
        name: value for name, value in spec if name not in ("storage", "api_keys")
    }
    fields |= {
        "model": ModelSpec(**dict(spec.storage)),
        "env": [*spec.env, *pool_env],
        "preflight": False,
        "router": PoolWorkloadRouterSpec(
            **dict(spec.router),
            pool_name=pool.metadata.name,
            keys_secret_name=pool.keys_secret_name,
        ),
        "pod_template": _require_router_token(spec.pod_template or PodTemplatePatch(), metadata),
    }
    return LLMService.model_construct(
        metadata=metadata, status=pool.status, spec=LLMServiceSpec.model_construct(**fields)
    )


def _require_router_token(patch: PodTemplatePatch, metadata: PoolWorkloadMeta) -> PodTemplatePatch:
    """Require the token from a pod's start, since only the routers check the services' keys."""
    annotations = patch.metadata.annotations | {
        ROUTER_TOKEN_ANNOTATION: derive_router_token(metadata)
    }
    pod_metadata = patch.metadata.model_copy(update={"annotations": annotations})
    return patch.model_copy(update={"metadata": pod_metadata})
