"""The operator's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from llm_operator.api.status import LLMServiceStatus
from llm_operator.kube.kinds import ObjectKey

_PREFIX = "llmservice_operator"

LEADER = Gauge(f"{_PREFIX}_leader", "1 if this replica is the leader.")
QUEUE_DEPTH = Gauge(f"{_PREFIX}_queue_depth", "Services queued for a reconcile.")
RECONCILES = Counter(f"{_PREFIX}_reconciles", "Reconciles, by result.", ["result"])
RECONCILE_SECONDS = Histogram(f"{_PREFIX}_reconcile_seconds", "Duration of a reconcile.")
ROLLBACKS = Counter(f"{_PREFIX}_rollbacks", "Versions that were rolled back.")


class _ServiceStatusCollector(Collector):
    """Built at each scrape, so that no series outlives its service or its reason."""

    def __init__(self) -> None:
        self.statuses: dict[ObjectKey, LLMServiceStatus] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        label_names = ["service_namespace", "service"]
        ready = GaugeMetricFamily(
            "llmservice_service_ready",
            "The Ready condition.",
            labels=[*label_names, "phase", "reason"],
        )
        available = GaugeMetricFamily(
            "llmservice_service_available", "The Available condition.", labels=label_names
        )
        for key, status in self.statuses.items():
            if condition := status.get_condition("Ready"):
                ready.add_metric(
                    [*key, str(status.phase), condition.reason], condition.status == "True"
                )
            if condition := status.get_condition("Available"):
                available.add_metric(key, condition.status == "True")
        yield from (ready, available)


SERVICE_COLLECTOR = _ServiceStatusCollector()
REGISTRY.register(SERVICE_COLLECTOR)
