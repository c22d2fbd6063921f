"""Helpers that build LLMService manifests and observe a service through kubectl."""

import time

import yaml
from prometheus_client.parser import text_string_to_metric_families

from llm_core.contracts.container import PORT
from llm_core.contracts.router_contract import ROUTER_METRICS_PATH
from llm_operator.kube.accessors import get_condition, get_name, is_ready, is_terminating
from llm_operator.kube.kinds import LLM_POOL, LLM_SERVICE, KubeObject
from llm_operator.manifests.metadata import (
    COMPONENT_LABEL,
    ROUTER_COMPONENT,
    SERVICE_LABEL,
    get_pool_workload_name,
    is_router_object,
)
from tests.support.kubectl import Kubectl
from tests.support.paths import EXAMPLE_MANIFEST
from tests.support.shell import SetupError, wait_for

METRICS_TOKEN = "end-to-end-metrics-token"
_FETCH_METRICS_SCRIPT = """
import http.client, sys
port, path, token = sys.argv[1:]
connection = http.client.HTTPConnection("127.0.0.1", int(port))
connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
print(connection.getresponse().read().decode())
"""


def load_example() -> KubeObject:
    manifest: KubeObject = yaml.safe_load(EXAMPLE_MANIFEST.read_text())
    return manifest


def build_small_service(
    name: str, variables: dict[str, str] | None = None, /, **spec: object
) -> KubeObject:
    """Return the example with low resource requests, and with `name` as its model ID too."""
    # Busy-waiting OpenMP threads would starve other pods. In bfloat16, output depends on batching.
    variables = {"MODEL_ID": name, "OMP_NUM_THREADS": "1", "DTYPE": "float32", **(variables or {})}
    small_spec = {
        "env": [{"name": key, "value": value} for key, value in variables.items()],
        "resources": {"requests": {"cpu": "100m"}, "limits": {"memory": "4Gi"}},
        "preflight": False,
    }
    return load_example() | {
        "metadata": {"name": name},
        "spec": load_example()["spec"] | small_spec | spec,
    }


def build_pool(name: str, /, **spec: object) -> KubeObject:
    return {**LLM_POOL.type_meta, "metadata": {"name": name}, "spec": spec}


def build_pooled_service(name: str, pool: str, path: str, /, **spec: object) -> KubeObject:
    pooled_spec = {"pool": pool, "model": {"path": path}} | spec
    return {**LLM_SERVICE.type_meta, "metadata": {"name": name}, "spec": pooled_spec}


def _parse_name(name: str) -> tuple[str, str]:
    """Return the resource type and name. The functions below accept pool/NAME for a service."""
    pool_name = name.removeprefix("pool/")
    return ("llm", name) if pool_name == name else ("llmpool", pool_name)


def wait_for_reason(kubectl: Kubectl, name: str, reason: str, *, message_contains: str = "") -> str:
    """Wait until the current generation's Ready condition has `reason`, and return its message."""
    deadline = time.monotonic() + kubectl.rollout_timeout_seconds
    ready: KubeObject = {}
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        for service in kubectl.watch(*_parse_name(name), timeout_seconds=remaining_seconds):
            ready = get_condition(service, "Ready")
            is_current = ready.get("observedGeneration") == service["metadata"]["generation"]
            if is_current and ready["reason"] == reason and message_contains in ready["message"]:
                return str(ready["message"])
        time.sleep(1)
    last_condition = f"{ready.get('reason')}: {ready.get('message')}"
    raise SetupError(
        f"timed out after {kubectl.rollout_timeout_seconds:g} s waiting for {name} to report "
        f"{reason}; its last Ready condition was {last_condition}"
    )


def wait_for_pods_restarted(
    kubectl: Kubectl, name: str, old_pods: list[KubeObject]
) -> list[KubeObject]:
    """Wait until every container of `old_pods` is replaced by a ready one, and return the pods."""

    def get_restarted_pods() -> list[KubeObject] | None:
        pods = list_model_pods(kubectl, name)
        all_ready = len(pods) == len(old_pods) and all(map(is_ready, pods))
        if all_ready and get_container_ids(pods).isdisjoint(get_container_ids(old_pods)):
            return pods
        return None

    pods = wait_for(
        f"every pod of {name} to restart",
        get_restarted_pods,
        timeout_seconds=kubectl.rollout_timeout_seconds,
    )
    wait_for_reason(kubectl, name, "Serving")
    return pods


def list_model_pods(
    kubectl: Kubectl, name: str, *, include_terminating: bool = False
) -> list[KubeObject]:
    """Return the service's model pods, sorted by name."""
    selector = kubectl.get(*_parse_name(name))["status"]["selector"]
    pods = kubectl.list_objects("pods", f"--selector={selector}")
    return [pod for pod in pods if include_terminating or not is_terminating(pod)]


def list_router_pods(kubectl: Kubectl, name: str) -> list[KubeObject]:
    """Return the service's router pods that are not terminating."""
    return [
        pod
        for pod in kubectl.list_objects("pods", _build_router_selector_flag(name))
        if not is_terminating(pod)
    ]


def _build_router_selector_flag(name: str) -> str:
    resource_type, name = _parse_name(name)
    label = name if resource_type == "llm" else get_pool_workload_name(name)
    return f"--selector={SERVICE_LABEL}={label},{COMPONENT_LABEL}={ROUTER_COMPONENT}"


def wait_for_pods(kubectl: Kubectl, name: str, count: int) -> list[KubeObject]:
    """Wait until the service has exactly `count` model pods, all ready and none terminating."""
    pods: list[KubeObject] = []

    def has_expected_pods() -> bool:
        pods[:] = list_model_pods(kubectl, name, include_terminating=True)
        return len(pods) == count and all(is_ready(pod) and not is_terminating(pod) for pod in pods)

    wait_for(
        f"{name} to have {count} pods",
        has_expected_pods,
        timeout_seconds=kubectl.rollout_timeout_seconds,
    )
    return pods


def wait_for_routers(kubectl: Kubectl, name: str) -> list[KubeObject]:
    """Wait for the router Deployment's rollout to complete, and return its pods."""
    (deployment,) = wait_for(
        "routers", lambda: kubectl.list_objects("deployments", _build_router_selector_flag(name))
    )
    kubectl("rollout", "status", f"deployment/{get_name(deployment)}", "--timeout=5m")
    return list_router_pods(kubectl, name)


def read_metric(kubectl: Kubectl, pod: KubeObject, name: str, **labels: str) -> float:
    """Sum the samples of `llmservice_{name}` that match `labels`, on a model or router pod."""
    path = ROUTER_METRICS_PATH if is_router_object(pod) else "/metrics"
    if "key" in labels:  # the API server's proxy does not forward an Authorization header
        command = ("python", "-c", _FETCH_METRICS_SCRIPT, str(PORT), path, METRICS_TOKEN)
        metrics_text = kubectl("exec", get_name(pod), "--", *command)
    else:
        metrics_text = kubectl.fetch_from_pod(get_name(pod), PORT, path)
    return sum(
        sample.value
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
        if sample.name == f"llmservice_{name}" and labels.items() <= sample.labels.items()
    )


def read_router_metric(kubectl: Kubectl, service: str, name: str, **labels: str) -> float:
    """Sum the samples of `llmservice_gateway_{name}` over the routers of `service`."""
    pods = list_router_pods(kubectl, service)
    return sum(read_metric(kubectl, pod, f"gateway_{name}", **labels) for pod in pods)


def inject_crash(kubectl: Kubectl, pod: KubeObject, message: str) -> None:
    """Make the fake runtime in `pod` exit with `message`, now and after every restart."""
    script = 'echo "$0" >/tmp/next && (sleep 1; mv /tmp/next /tmp/fault) >&- 2>&- &'
    kubectl("exec", get_name(pod), "--", "sh", "-c", script, message)


def get_container_ids(pods: list[KubeObject]) -> set[str]:
    """Return each pod's first container ID, which changes on a restart or a replacement."""
    return {pod["status"]["containerStatuses"][0]["containerID"] for pod in pods}


def list_events(kubectl: Kubectl, name: str, reason: str) -> list[KubeObject]:
    field_selector = f"involvedObject.kind=LLMService,involvedObject.name={name}"
    return kubectl.list_objects("events", f"--field-selector={field_selector},reason={reason}")
