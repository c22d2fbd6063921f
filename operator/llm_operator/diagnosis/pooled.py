"""Diagnoses a pooled service from the state of its pool."""

from llm_core.contracts.container import MODEL_PATH
from llm_operator.api.llmpool import LLMPool
from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import Phase
from llm_operator.diagnosis.result import (
    STARTING_REASON,
    Diagnosis,
    build_failed_diagnosis,
    build_pending_diagnosis,
    build_starting_diagnosis,
    format_excerpt,
)


def diagnose_missing_pool(service: LLMService) -> Diagnosis:
    return build_pending_diagnosis(
        "PoolNotFound",
        f"The namespace {service.metadata.namespace} has no valid LLMPool {service.spec.pool}, and "
        "a pool serves only its own namespace. Create it.",
    )


def build_load_failure(error_message: str) -> Diagnosis:
    # Report paths relative to the pool's storage, as the user wrote them.
    cause = format_excerpt(error_message.replace(f"{MODEL_PATH}/", "/"))
    return build_failed_diagnosis(
        "LoadFailed",
        f"The pool cannot load the model: {cause} Fix the cause, then change the spec or run "
        "`llmservice restart`.",
    )


def is_pool_available(pool: LLMPool) -> bool:
    available = pool.status.get_condition("Available")
    return available is not None and available.status == "True"


def check_pool(pool: LLMPool) -> Diagnosis | None:
    """Return why `pool` takes no requests, or None if it does or will on demand."""
    if is_pool_available(pool):
        return None
    name, phase, ready = pool.metadata.name, pool.status.phase, pool.status.get_condition("Ready")
    if not (phase and ready) or phase in (Phase.STARTING, Phase.READY, Phase.IDLE):
        return build_starting_diagnosis(STARTING_REASON, f"The pool {name} is starting.")
    message = f"The pool {name} takes no requests ({ready.reason}). {ready.message}"
    return Diagnosis(phase, "PoolUnavailable", message)


def diagnose_serving_model(pool: LLMPool) -> Diagnosis:
    name = pool.metadata.name
    if pool.status.ready_replicas:
        return Diagnosis(Phase.READY, "Serving", f"The pool {name} serves the current spec.")
    return Diagnosis(
        Phase.IDLE, "WillWake", f"The pool {name} has no replica. The next request starts one."
    )
