"""The RouteAccepted condition of a route with several parents."""

import pytest

from llm_operator.diagnosis.http_route import evaluate_route_acceptance
from llm_operator.manifests.external_routes import build_http_route
from llm_operator.state.observed import ObservedState
from tests.operator.manifest_builders import API_KEYS, build_llm_service, parse_unresolved_service

GENERATION = 2
PARENTS = [{"name": "internal"}, {"name": "public", "namespace": "edge", "sectionName": "https"}]


def build_parent_status(parent, generation=GENERATION, **statuses):
    conditions = [
        {"type": name, "status": status, "reason": "Cause", "observedGeneration": generation}
        for name, status in ({"Accepted": "True"} | statuses).items()
    ]
    reference = {"group": "gateway.networking.k8s.io", "kind": "Gateway"} | parent
    return {"parentRef": reference, "conditions": conditions}


@pytest.mark.parametrize(
    ("second_parent_status", "expected"),
    [
        (build_parent_status(PARENTS[1]), ("True", "Accepted")),
        (build_parent_status(PARENTS[1], Accepted="False"), ("False", "RouteRejected")),
        (build_parent_status(PARENTS[1], ResolvedRefs="False"), ("False", "RouteRejected")),
        (build_parent_status(PARENTS[1], GENERATION - 1), ("Unknown", "RoutePending")),
        (build_parent_status(PARENTS[1] | {"sectionName": "http"}), ("Unknown", "RoutePending")),
    ],
)
def test_every_parent_must_accept_the_current_generation(second_parent_status, expected):
    service = parse_unresolved_service(
        build_llm_service(apiKeys=API_KEYS, httpRoute={"parentRefs": PARENTS})
    )
    route = build_http_route(service.metadata, service.spec.http_route)
    route["metadata"]["generation"] = GENERATION
    # A controller may fill in the namespace.
    first_parent_status = build_parent_status(
        PARENTS[0] | {"namespace": service.metadata.namespace}
    )
    route["status"] = {"parents": [first_parent_status, second_parent_status]}
    status, reason, message = evaluate_route_acceptance(service, ObservedState(children=[route]))
    assert (status, reason) == expected
    assert ("Gateway edge/public" in message) is (status != "True")
