"""Deploys a pool on the control plane, and writes its router's reports."""

import json

from llm_core.contracts.pool_routes import (
    REPORT_ANNOTATION_PREFIX,
    LoadResult,
    PodModels,
    RouteReport,
    RouterReport,
    parse_route,
)
from llm_operator.kube.accessors import get_name
from tests.operator import fake_kubelet
from tests.operator.fake_router import start_router
from tests.support.llmservices import build_pool
from tests.support.shell import wait_for

POOL = "a10"
POD_ADDRESS = "10.0.0.5"
STORAGE = {"pvc": {"claimName": "models"}}


class FakePoolRouter:
    def __init__(self, kubectl):
        self.kubectl, self.name, self.routes = kubectl, start_router(kubectl), {}
        (lease,) = kubectl.list_objects("leases")
        self._lease = get_name(lease)

    def wait_for_route(self, service, predicate=bool):
        def find_route():
            live = self.kubectl.get("service", service)
            route = live and parse_route(live["metadata"]["annotations"])
            return route and predicate(route) and route

        return wait_for(f"the route of {service}", find_route)

    def report(self, service, route, *results, canary=None, unknown_key_names=()):
        self.routes[service] = RouteReport(route.digest, results, canary, unknown_key_names)
        report = RouterReport(self.routes, {POD_ADDRESS: PodModels(loaded=(service,))})
        annotation = f"{REPORT_ANNOTATION_PREFIX}{self.name}={report.to_json()}"
        self.kubectl("annotate", "--overwrite", "lease", self._lease, annotation)

    def finish_trial(self, service, error=None):
        """Report the candidate's result, acknowledge the next route, and return that."""
        route = self.wait_for_route(service, lambda route: route.candidate)
        self.report(service, route, LoadResult(route.candidate.version, error))
        route = self.wait_for_route(service, lambda route: not route.candidate)
        self.report(service, route)
        return route


def deploy_pool(kubectl, **spec):
    kubectl.apply(build_pool(POOL, storage=STORAGE, router={"replicas": 1}, **spec))
    pod = fake_kubelet.start_pod(kubectl)
    addresses = {"status": {"podIP": POD_ADDRESS, "podIPs": [{"ip": POD_ADDRESS}]}}
    kubectl("patch", "pod", pod, "--subresource=status", f"--patch={json.dumps(addresses)}")
    return pod, FakePoolRouter(kubectl)
