"""The injected faults. Each injection returns once the system is healthy again."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from e2e.cluster.base import LocalCluster
from e2e.install import OPERATOR_NAME, get_operator_leader
from llm_operator.kube.accessors import get_creation_time, get_name, is_ready
from llm_operator.kube.kinds import KubeObject
from tests.support.kubectl import Kubectl
from tests.support.llmservices import (
    get_container_ids,
    list_model_pods,
    list_router_pods,
    wait_for_pods,
    wait_for_reason,
    wait_for_routers,
)
from tests.support.shell import wait_for

REPLICAS = 2


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[], None]
    is_connection_breaking: bool = False
    """Whether it kills the process that clients are connected to, so no router can retry."""


@dataclass(frozen=True)
class FaultInjector:
    cluster: LocalCluster
    kubectl: Kubectl
    system_kubectl: Kubectl
    service: str

    def list_faults(self) -> list[Fault]:
        return [
            Fault(
                "a model pod is killed",
                lambda: self._kill_pod(self.kubectl, self._select_model_pod()),
            ),
            Fault("a router is deleted", lambda: self._delete_pod(self._select_router_pod())),
            Fault("the operator's leader is killed", self._kill_leader),
            Fault("a model pod is deleted", lambda: self._delete_pod(self._select_model_pod())),
            Fault("the API server is killed", self._kill_api_server),
            Fault(
                "a router is killed",
                lambda: self._kill_pod(self.kubectl, self._select_router_pod()),
                is_connection_breaking=True,
            ),
        ]

    def wait_until_healthy(self) -> None:
        wait_for_reason(self.kubectl, self.service, "Serving")
        wait_for_pods(self.kubectl, self.service, REPLICAS)
        wait_for_routers(self.kubectl, self.service)

    def _select_model_pod(self) -> KubeObject:
        return _get_newest_pod(list_model_pods(self.kubectl, self.service))

    def _select_router_pod(self) -> KubeObject:
        return _get_newest_pod(list_router_pods(self.kubectl, self.service))

    def _kill_pod(self, kubectl: Kubectl, pod: KubeObject) -> None:
        old_container_ids = get_container_ids([pod])

        def has_restarted() -> bool:
            current_pod = kubectl.get("pod", get_name(pod))
            return is_ready(current_pod) and get_container_ids([current_pod]) != old_container_ids

        self.cluster.kill_container(pod)
        # CrashLoopBackOff delays a restart by up to five minutes.
        wait_for(f"{get_name(pod)} to restart", has_restarted, timeout_seconds=600)
        self.wait_until_healthy()

    def _delete_pod(self, pod: KubeObject) -> None:
        self.kubectl("delete", "pod", get_name(pod))
        self.wait_until_healthy()

    def _kill_leader(self) -> None:
        leader = wait_for("a leader", lambda: get_operator_leader(self.system_kubectl))
        self._kill_pod(self.system_kubectl, self.system_kubectl.get("pod", leader))
        self.system_kubectl("rollout", "status", f"deployment/{OPERATOR_NAME}")

    def _kill_api_server(self) -> None:
        self.cluster.restart_api_server()
        time.sleep(10)  # for every watch to reconnect
        self.wait_until_healthy()


def _get_newest_pod(pods: list[KubeObject]) -> KubeObject:
    """Return the newest pod. The oldest is never killed, so its memory is sampled throughout."""
    return max(pods, key=lambda pod: (get_creation_time(pod), get_name(pod)))
