"""Finds the pods that will remain once the controllers have acted on the current specs.

A spec reaches pods through the operator, the Deployment controller and the ReplicaSet controller.
Until all three have acted, any pod may be about to be deleted.
"""

from collections import Counter

from llm_operator.kube.accessors import get_name, is_terminating
from llm_operator.manifests.metadata import get_annotation
from tests.support.shell import SetupError

# Owners precede their dependents, so each list is at least as recent as its owners' status.
_KINDS = "llmservices,llmpools,deployments,replicasets,statefulsets,jobs,pods"


def list_retained_pods(kubectl):
    """Return the pods that are not terminating, unless their owner is deleted or superseded.

    Raises SetupError, which `wait_for` retries, while a controller has yet to act.
    """
    objects = kubectl.list_objects(_KINDS)
    pods = [live for live in objects if live["kind"] == "Pod" and not is_terminating(live)]
    owners = {live["metadata"]["uid"]: live for live in objects if live["kind"] != "Pod"}
    pod_counts = Counter(map(_get_owner_uid, pods))
    for uid, owner in owners.items():
        if owner["kind"] == "Job":
            continue  # it has no observedGeneration, and is never scaled
        description = f"{owner['kind']} {get_name(owner)}"
        generation = owner["metadata"]["generation"]
        if owner.get("status", {}).get("observedGeneration") != generation:
            raise SetupError(f"generation {generation} of {description} is not observed")
        if pod_counts[uid] > owner["spec"].get("replicas", 0):
            raise SetupError(f"{description} has more pods than spec.replicas")

    def is_retained(pod):
        owner = owners.get(_get_owner_uid(pod))
        if not (owner and owner["kind"] == "ReplicaSet"):
            return bool(owner)
        deployment = owners.get(_get_owner_uid(owner))
        return bool(deployment) and _get_revision(deployment) == _get_revision(owner)

    return list(filter(is_retained, pods))


def _get_revision(live):
    return get_annotation(live, "deployment.kubernetes.io/revision")


def _get_owner_uid(live):
    return next((owner["uid"] for owner in live["metadata"].get("ownerReferences", [])), None)
