"""Runs one service's reconciles against a simulated Deployment controller, scheduler and router.

It has a clock, so it can test timers and long sequences that the real control plane is too slow
for. Every reconcile starts from the serialized status, as it would after an operator restart.
"""

from datetime import timedelta
from itertools import count

from llm_core.contracts.canary import CANARY_REPORT_PREFIX, CanaryReport, VersionStatistics
from llm_core.contracts.router_contract import DemandRecord, get_demand_annotation_key
from llm_operator.api.status import LLMServiceStatus
from llm_operator.controller.outcome import evaluate_outcome
from llm_operator.controller.plan import build_reconcile_plan
from llm_operator.kube.accessors import format_timestamp, get_name, get_node_name, is_ready
from llm_operator.manifests.metadata import ROUTER_COMPONENT, get_manifest_hash, is_router_object
from llm_operator.manifests.spec_hash import get_spec_hash
from llm_operator.state.canary import read_live_canary_route
from llm_operator.state.observed import ObservedState
from llm_operator.state.routers import RouterState
from llm_operator.status.builder import build_status
from tests.operator.cluster_state_builders import (
    CONFIG,
    INSUFFICIENT_GPU_MESSAGE,
    NOW,
    make_pod,
    make_ready_pod,
    make_unresolved_service,
    make_unschedulable_pod,
)

_MAX_TICKS = 100


class SimulatedCluster:
    def __init__(self, gpu_count=100, **spec):
        self.gpu_count, self.now = gpu_count, NOW
        self.spec = {"preflight": False, "router": {}, **spec}
        self.annotations, self.generation, self.status = {}, 1, LLMServiceStatus()
        self.children, self.pods_by_deployment = {}, {}
        self.statistics, self.request_count = (VersionStatistics(), VersionStatistics()), 0
        self.is_router_reporting, self.unready_versions = True, set()
        self.history = []  # after each tick, the route and the version of each ready pod
        self._pod_ids = count()
        self.run()

    @property
    def service(self):
        service = make_unresolved_service(**self.spec)
        changes = {"annotations": self.annotations, "generation": self.generation}
        metadata = service.metadata.model_copy(update=changes)
        return service.model_copy(update={"status": self.status, "metadata": metadata})

    @property
    def pods(self):
        return [pod for pods in self.pods_by_deployment.values() for pod in pods]

    @property
    def ready_versions(self):
        return [get_spec_hash(pod) for pod in self.pods if is_ready(pod)]

    @property
    def route(self):
        observed = ObservedState(list(self.children.values()))
        return read_live_canary_route(RouterState(self.service.metadata, observed))

    @property
    def reason(self):
        return self.status.get_condition("Ready").reason

    def run(self, seconds=0, **spec_changes):
        """Advance the clock, change the spec, and tick until nothing changes."""
        self.now += timedelta(seconds=seconds)
        self.spec |= spec_changes
        self.generation += bool(spec_changes)
        for _ in range(_MAX_TICKS):
            if not self.tick():
                return
        raise AssertionError(f"the service does not settle: {self.status}")

    def tick(self):
        """Reconcile once, move each Deployment one step, and return whether anything changed."""
        previous = repr((self.status, self.pods))
        has_writes = self._reconcile()
        self._sync_deployments()
        self.history.append((self.route, self.ready_versions))
        return has_writes or repr((self.status, self.pods)) != previous

    def _reconcile(self):
        service, observed = self.service, ObservedState(list(self.children.values()))
        routers = filter(None, [observed.get_deployment(ROUTER_COMPONENT)])
        router_pods = [make_ready_pod(item["spec"]["template"], name="router") for item in routers]
        for lease in (child for child in observed.children if child["kind"] == "Lease"):
            lease["metadata"]["annotations"] |= self._build_reports()
        observed = ObservedState(observed.children, [*router_pods, *self.pods])
        plan = build_reconcile_plan(service, observed, CONFIG, self.now)
        writes = [write for write in plan.writes + plan.router_writes if not write.is_patch_only]
        for write in writes:
            timestamp = format_timestamp(self.now)
            write.manifest["metadata"] |= {
                "generation": 1,
                "creationTimestamp": timestamp,
                "uid": "",
            }
            self.children[write.kind.name, get_name(write.manifest)] = write.manifest
        status = build_status(evaluate_outcome(plan), CONFIG)
        self.status = LLMServiceStatus.model_validate(status.to_manifest())
        for child in plan.deletions:
            del self.children[child["kind"], get_name(child)]
        return bool(writes or plan.deletions)

    def _build_reports(self):
        route, reports = self.route, {}
        if self.request_count:
            record = DemandRecord(self.request_count, self.now)
            reports[get_demand_annotation_key("router")] = record.to_json()
        report = CanaryReport()
        if route and self.is_router_reporting:
            report = CanaryReport(route.digest, route.analysis_id, *self.statistics)
        return reports | {f"{CANARY_REPORT_PREFIX}router": report.to_json()}

    def _sync_deployments(self):
        deployments = {
            name: child["spec"]
            for (kind, name), child in self.children.items()
            if kind == "Deployment" and not is_router_object(child)
        }
        self.pods_by_deployment = {
            name: self.pods_by_deployment.get(name, []) for name in deployments
        }
        for name, spec in deployments.items():
            self._roll_pods(spec, self.pods_by_deployment[name])
        for pods in self.pods_by_deployment.values():
            for index, pod in enumerate(pods):
                pods[index] = self._start_pod(pod)

    def _roll_pods(self, spec, pods):
        replicas, limits = spec["replicas"], spec["strategy"]["rollingUpdate"]
        template_hash = get_manifest_hash(spec["template"])
        pods.sort(key=is_ready)
        current = [pod for pod in pods if get_manifest_hash(pod) == template_hash]
        for pod in current[: max(0, len(current) - replicas)]:
            pods.remove(pod)
        for pod in [pod for pod in pods if pod not in current]:
            can_stop = sum(map(is_ready, pods)) > replicas - limits["maxUnavailable"]
            if can_stop or not is_ready(pod):
                pods.remove(pod)
        for _ in range(min(replicas - len(current), replicas + limits["maxSurge"] - len(pods))):
            pods.append(make_pod(spec["template"], node=None, name=f"pod-{next(self._pod_ids)}"))

    def _start_pod(self, pod):
        """Schedule `pod` in one tick, and make it ready in the next."""
        if get_node_name(pod):
            can_start = get_spec_hash(pod) not in self.unready_versions
            return (make_ready_pod if can_start else make_pod)(pod, name=get_name(pod))
        if sum(bool(get_node_name(other)) for other in self.pods) < self.gpu_count:
            return make_pod(pod, name=get_name(pod))
        return make_unschedulable_pod(INSUFFICIENT_GPU_MESSAGE, pod, name=get_name(pod))
