"""The control plane has no kubelets, so the tests write the status of nodes and pods."""

import json
from datetime import UTC, datetime

from llm_operator.kube.accessors import format_timestamp, get_name, get_node_name, is_terminating
from llm_operator.manifests.metadata import COMPONENT_LABEL
from tests.operator.convergence import list_retained_pods
from tests.operator.manifest_builders import NO_ROUTER, SERVICE_NAME, build_llm_service
from tests.support.llmservices import wait_for_reason
from tests.support.shell import wait_for

GPU_RESOURCE = "nvidia.com/gpu"
FAKE_NODE_NAME = "fake-node"
HUB_MODEL = {"huggingface": {"id": "team/chat-7b"}}


def build_minimal_service(name=SERVICE_NAME, /, **spec):
    """Build an LLMService that needs no preflight check, PersistentVolumeClaim or router."""
    defaults = {"model": HUB_MODEL, "preflight": False, "router": NO_ROUTER}
    return build_llm_service(name, **defaults | spec)


def add_node(kubectl, gpus, product=None):
    """Create a node, once other tests' pending GPU pods are gone and cannot be scheduled on it."""
    other_namespaces_selector = (
        f"--field-selector=spec.nodeName=,metadata.namespace!={kubectl.namespace}"
    )
    limits = "--output=jsonpath={.items[*].spec.containers[*].resources.limits}"
    wait_for(
        "the deletion of other tests' pods",
        lambda: GPU_RESOURCE not in kubectl("get", "pods", "-A", other_namespaces_selector, limits),
    )
    capacity = {
        "cpu": 512,
        "memory": "4Ti",
        "ephemeral-storage": "4Ti",
        "pods": 100,
        GPU_RESOURCE: gpus,
    }
    labels = {f"{GPU_RESOURCE}.product": product} if product else {}
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"generateName": f"{kubectl.namespace}-", "labels": labels},
        "status": {"capacity": capacity, "allocatable": capacity},
    }
    create_object(kubectl, node)


def create_object(kubectl, manifest):
    kubectl("create", "--filename=-", stdin=json.dumps(manifest))


def list_pods(kubectl, component="model"):
    return kubectl.list_objects("pods", f"--selector=app.kubernetes.io/component={component}")


def list_pod_names(kubectl):
    return [get_name(pod) for pod in list_pods(kubectl) if not is_terminating(pod)]


def list_pending_pods(kubectl, component="model"):
    """Return the Pending pods that no controller is about to delete."""
    return [
        pod
        for pod in list_retained_pods(kubectl)
        if pod["metadata"]["labels"].get(COMPONENT_LABEL) == component
        and pod["status"]["phase"] == "Pending"
    ]


def wait_for_new_pod(kubectl, component="model", *, scheduled=False):
    """Wait for a pod that is still Pending, and return its name."""

    def find_pod():
        pods = list_pending_pods(kubectl, component)
        return next((get_name(pod) for pod in pods if get_node_name(pod) or not scheduled), None)

    return wait_for("a new pod", find_pod)


def wait_for_new_group(kubectl, size):
    """Wait for `size` Pending pods, and return their names.

    The operator would restart a group in which a rank is ready before its peers exist.
    """

    def find_pending_ranks():
        ranks = list(map(get_name, list_pending_pods(kubectl)))
        return len(ranks) == size and ranks

    return wait_for("a new group", find_pending_ranks)


def bind_pod(kubectl, pod):
    """Bind `pod` to a node, so that the scheduler stops marking it unschedulable."""
    target = {"kind": "Node", "name": FAKE_NODE_NAME}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": target}
    create_object(kubectl, binding)


def report_pod_status(kubectl, pod, *, ready, phase="Running", **container):
    now = format_timestamp(datetime.now(UTC))
    status = {
        "phase": phase,
        "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}],
        "containerStatuses": [
            {"name": "model", "image": "any", "imageID": "", "ready": ready, "restartCount": 0}
            | container
        ],
    }
    kubectl(
        "patch", "pod", pod, "--subresource=status", f"--patch={json.dumps({'status': status})}"
    )


def report_crash(kubectl, pod, message, *, crash_count=1):
    terminated = {"terminated": {"exitCode": 1, "message": message}}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    report_pod_status(
        kubectl, pod, ready=False, state=waiting, lastState=terminated, restartCount=crash_count - 1
    )


def start_pod(kubectl, *, scheduled=False):
    pod = wait_for_new_pod(kubectl, scheduled=scheduled)
    report_pod_status(kubectl, pod, ready=True)
    return pod


def finish_draining(kubectl, pod):
    """Wait until `pod` is terminating, then remove it, as its kubelet would."""
    wait_for(f"{pod} to be deleted", lambda: is_terminating(kubectl.get("pod", pod)))
    kubectl("delete", "pod", pod, "--force", "--wait=false")


def deploy_service(kubectl, *, scheduled=False, **spec):
    """Bring a service of one replica to Ready, and return its pod's name."""
    kubectl.apply(build_minimal_service(**spec))
    pod = start_pod(kubectl, scheduled=scheduled)
    wait_for_reason(kubectl, SERVICE_NAME, "Serving")
    return pod


def finish_check(kubectl, report):
    """Complete the next preflight pod, with `report` as its termination message."""
    terminated = {
        "exitCode": 0,
        "message": report.to_termination_message().decode(),
        "finishedAt": format_timestamp(datetime.now(UTC)),
    }
    pod = wait_for_new_pod(kubectl, "preflight")
    report_pod_status(
        kubectl, pod, ready=False, phase="Succeeded", state={"terminated": terminated}
    )
