"""Asks the operator to end a canary's step."""

from llm_cli.cluster.connection import KubeOptions, connect_to_cluster
from llm_operator.api.llmservice import PartialLLMService
from llm_operator.api.status import CanaryPhase, CanaryStatus
from llm_operator.errors import ClusterError
from llm_operator.kube.kinds import LLM_SERVICE, ObjectKey, get_key
from llm_operator.manifests.canary import PROMOTE_ANNOTATION, format_promotion
from llm_operator.state.stored_status import is_status_current


async def promote_service(
    options: KubeOptions, name: str, *, full: bool
) -> tuple[ObjectKey, CanaryStatus]:
    """Request the end of the current step, or of all. Return the canary as it was before."""
    async with connect_to_cluster(options) as cluster:
        (resource,) = await cluster.find_services(name)
        canary = get_promotable_canary(PartialLLMService.model_validate(resource), full=full)
        annotations = {PROMOTE_ANNOTATION: format_promotion(canary, full=full)}
        key = get_key(resource)
        await cluster.client.patch(LLM_SERVICE, key, {"metadata": {"annotations": annotations}})
    return key, canary


def get_promotable_canary(service: PartialLLMService, *, full: bool) -> CanaryStatus:
    """Return the service's canary, or raise ClusterError if it cannot be promoted now."""
    name, rollout = service.metadata.name, service.status.rollout
    status_hint = f"see `llmservice status {name}`"
    if not is_status_current(service):
        raise ClusterError(f"the operator has not reconciled the latest change; {status_hint}")
    if not (rollout and (canary := rollout.canary)):
        raise ClusterError(f"{name} has no canary in progress; {status_hint}")
    if canary.phase is CanaryPhase.PROMOTING:
        raise ClusterError(f"the canary of {name} is already promoted; {status_hint}")
    if canary.phase is CanaryPhase.STARTING and not full:
        raise ClusterError(
            f"step {canary.step} has not started, since its replicas are not ready; wait, or skip "
            "all steps with --full"
        )
    return canary
