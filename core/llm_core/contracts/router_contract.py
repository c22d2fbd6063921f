"""The ports, labels and demand records that the operator and the routers must agree on."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated

import msgspec

PORT_NAME = "http"  # of the port that routers use, in the Service that selects the model's pods
PEER_PORT = 8503  # where a service's routers, or the shared gateway's pods, sync their limits
ROUTER_METRICS_PATH = "/metrics/router"
METRICS_PATHS = ("/metrics", ROUTER_METRICS_PATH)

# The credential that a router reads from its environment and sends to its service's pods.
ROUTER_TOKEN_VARIABLE = "LLMSERVICE_ROUTER_TOKEN"
ROUTER_TOKEN_HEADER = "x-llmservice-router-token"

# The adapter that a request names. A pod that has yet to read its name refuses the request.
ADAPTER_HEADER = "x-llmservice-adapter"

# For hosted models. A region becomes part of a host name.
CLOUD_ID_PATTERN, REGION_PATTERN = "[a-z0-9][a-z0-9.:_-]*", "[a-z0-9-]+"

SHARED_LABEL = {"llmservice.dev/shared": "true"}  # on a Service that the shared gateway serves
REQUIRES_API_KEY_LABEL = {"llmservice.dev/keys": "required"}  # on one that requires an API key

_DEMAND_ANNOTATION_PREFIX = "demand.llmservice.dev/"
_MAX_DEMAND = 1_000_000


class DemandRecord(msgspec.Struct, frozen=True, rename="camel"):
    """One router's demand, which it stores in an annotation of its service's Lease."""

    requests: Annotated[int, msgspec.Meta(ge=0, le=_MAX_DEMAND)]  # running or waiting
    # When it last had a request, by its own clock. Shows requests that ran between two records.
    active_at: Annotated[datetime, msgspec.Meta(tz=True)]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def get_demand_annotation_key(router_pod: str) -> str:
    return _DEMAND_ANNOTATION_PREFIX + router_pod


def parse_demand_records(annotations: Mapping[str, str]) -> dict[str, DemandRecord | None]:
    """Parse a Lease's demand records, keyed by router pod name. A malformed record is None."""
    return {
        name.removeprefix(_DEMAND_ANNOTATION_PREFIX): _parse_demand_record(text)
        for name, text in annotations.items()
        if name.startswith(_DEMAND_ANNOTATION_PREFIX)
    }


def _parse_demand_record(text: str) -> DemandRecord | None:
    try:
        return msgspec.json.decode(text, type=DemandRecord)
    except (ValueError, OverflowError, RecursionError):
        return None
