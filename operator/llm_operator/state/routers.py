"""The state of a service's routers, and which pods its client Service should select."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import cast

from llm_core.contracts.canary import CANARY_REPORT_PREFIX
from llm_core.contracts.pool_routes import REPORT_ANNOTATION_PREFIX
from llm_core.contracts.rate_limits import KEY_LIMITS_REPORT_PREFIX
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.kube.accessors import (
    get_name,
    is_past_grace_period,
    is_ready,
    is_selected_by_service,
    is_terminating,
)
from llm_operator.kube.kinds import CONFIG_MAP, LEASE, NETWORK_POLICY, SERVICE, get_kind
from llm_operator.kube.objects import ConfigMap, Pod, Resource, Service, WorkloadController
from llm_operator.manifests.metadata import (
    MODEL_COMPONENT,
    ROUTER_COMPONENT,
    get_annotation,
    get_manifest_hash,
    get_model_service_name,
    get_router_name,
)
from llm_operator.manifests.network import selects_router_pods
from llm_operator.manifests.tokens import (
    ROUTER_TOKEN_ANNOTATION,
    derive_router_token,
    get_stored_token,
    get_token_config_map_name,
    mounts_router_token,
    sends_router_token,
)
from llm_operator.state.observed import ObservedState
from llm_operator.state.workload import WorkloadState


@dataclass(frozen=True)
class RouterState:
    metadata: ObjectMeta
    observed: ObservedState

    @cached_property
    def client_service(self) -> Service | None:
        """The Service that clients call."""
        return cast("Service | None", self.observed.find_child(SERVICE, self.metadata.name))

    @cached_property
    def demand_lease(self) -> Resource | None:
        return self.observed.find_child(LEASE, get_router_name(self.metadata))

    @property
    def lease_annotations(self) -> dict[str, str]:
        lease = self.demand_lease
        return lease["metadata"].get("annotations", {}) if lease else {}

    @property
    def deployment(self) -> WorkloadController | None:
        return self.observed.get_deployment(ROUTER_COMPONENT)

    @cached_property
    def pods(self) -> list[Pod]:
        return self.observed.get_pods(ROUTER_COMPONENT)

    @property
    def ready_pods(self) -> list[Pod]:
        return [pod for pod in self._active_pods if is_ready(pod)]

    @property
    def unready_pods(self) -> list[Pod]:
        """Current pods that are not ready."""
        return [pod for pod in self._active_pods if self._is_pod_current(pod) and not is_ready(pod)]

    @property
    def is_current(self) -> bool:
        """Whether at least one router is ready, and no ready router is outdated."""
        return bool(self.ready_pods) and all(map(self._is_pod_current, self.ready_pods))

    @property
    def is_service_backend(self) -> bool:
        return self.client_service is not None and selects_router_pods(self.client_service)

    @property
    def can_serve(self) -> bool:
        """Whether a router is ready and the model Service exists, which its probe omits."""
        model_service = self.observed.find_child(SERVICE, get_model_service_name(self.metadata))
        return bool(self.ready_pods and model_service)

    @property
    def is_serving(self) -> bool:
        return self.is_service_backend and any(
            map(self.is_selected_by_client_service, self.ready_pods)
        )

    @property
    def token_checking_pods(self) -> list[Pod]:
        """The model's pods that can require the router token."""
        pods = self.observed.get_pods(MODEL_COMPONENT)
        return [pod for pod in pods if mounts_router_token(pod) and not is_terminating(pod)]

    @cached_property
    def token_config_map(self) -> ConfigMap | None:
        name = get_token_config_map_name(self.metadata)
        return cast("ConfigMap | None", self.observed.find_child(CONFIG_MAP, name))

    @property
    def may_reject_direct_calls(self) -> bool:
        """Whether the ConfigMap or a model pod still has the router token."""
        if self.token_config_map and get_stored_token(self.token_config_map):
            return True
        return any(get_annotation(pod, ROUTER_TOKEN_ANNOTATION) for pod in self.token_checking_pods)

    def get_required_token(self, *, routers_enabled: bool) -> str | None:
        """Return the router token exactly while all requests should carry it."""
        is_required = self.metadata.is_pool or (
            routers_enabled
            and self.is_service_backend
            and all(sends_router_token(pod, self.metadata) for pod in self.pods)
        )
        return derive_router_token(self.metadata) if is_required else None

    def get_live_pod_names(self, now: datetime) -> set[str]:
        """Return the names of the routers whose reports in the Lease still count."""
        return {get_name(pod) for pod in self.pods if not is_past_grace_period(pod, now)}

    def find_stale_report_annotations(self, now: datetime) -> list[str]:
        """Return the Lease's annotation keys that hold the reports of deleted routers."""
        live_pod_names = self.get_live_pod_names(now)
        return [
            key
            for prefix in (REPORT_ANNOTATION_PREFIX, CANARY_REPORT_PREFIX, KEY_LIMITS_REPORT_PREFIX)
            for key in sorted(self.lease_annotations)
            if key.startswith(prefix) and key.removeprefix(prefix) not in live_pod_names
        ]

    def needs_child(self, child: Resource) -> bool:
        """Return whether the routers depend on `child`.

        Excludes their NetworkPolicy, which must be deleted as soon as the client Service selects
        the model pods again.
        """
        return get_name(child) in self._child_names and get_kind(child) is not NETWORK_POLICY

    def is_selected_by_client_service(self, pod: Pod) -> bool:
        """Return whether the client Service selects `pod`.

        An exposed Service excludes pods that do not check API keys.
        """
        return self.client_service is not None and is_selected_by_service(pod, self.client_service)

    @cached_property
    def _child_names(self) -> tuple[str, str]:
        return get_router_name(self.metadata), get_model_service_name(self.metadata)

    @property
    def _active_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not is_terminating(pod)]

    def _is_pod_current(self, pod: Pod) -> bool:
        deployment = self.deployment
        return deployment is not None and get_manifest_hash(pod) == get_manifest_hash(
            deployment["spec"]["template"]
        )


def should_use_routers(spec: LLMServiceSpec, routers: RouterState, workload: WorkloadState) -> bool:
    """Return whether the client Service should select the routers instead of the model pods.

    The selector changes only once the new backend can serve, unless API keys would go unchecked.
    """
    if not spec.router.enabled:
        awaits_pods = bool(workload.desired_replicas) and not workload.is_rollout_complete
        return routers.is_serving and (routers.may_reject_direct_calls or awaits_pods)
    # A custom command that is already serving checks the keys in its env itself.
    needs_router_auth = spec.has_router_only_auth and bool(
        spec.api_keys or not routers.client_service
    )
    is_pool = routers.metadata.is_pool  # its pods cannot serve without a router
    return is_pool or routers.is_service_backend or routers.can_serve or needs_router_auth
