"""The gateway's Prometheus metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from llm_core.contracts.canary import CanaryRoute
from llm_gateway.proxy.response_parser import MeteredUsage
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.version_statistics import LatencySample, Outcome

_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class _MergedCollector:
    """Collects several registries that have the same families, for different services."""

    def __init__(self, registries: Iterable[CollectorRegistry]) -> None:
        self._registries = registries

    def collect(self) -> Iterator[Metric]:
        collections = (registry.collect() for registry in self._registries)
        for family, *others in zip(*collections, strict=True):
            family.samples += (sample for other in others for sample in other.samples)
            yield family


class _TotalsCollector:
    """Collects a registry's series, summed over the `key` label."""

    def __init__(self, registry: _MergedCollector) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            totals = defaultdict[tuple[str, tuple[tuple[str, str], ...]], float](float)
            for sample in family.samples:
                if not sample.name.endswith("_created"):  # timestamps cannot be summed
                    labels = tuple(item for item in sample.labels.items() if item[0] != "key")
                    totals[sample.name, labels] += sample.value
            summed = Metric(family.name, family.documentation, family.type)
            for (name, labels), value in totals.items():
                summed.add_sample(name, dict(labels), value)
            yield summed


class GatewayMetrics:
    def __init__(self) -> None:
        self._registry, self._process_registry = CollectorRegistry(), CollectorRegistry()
        ProcessCollector(registry=self._process_registry)
        self.list_included: Callable[[], list[GatewayMetrics]] = list  # a model pool's services
        self._families: list[Counter | Gauge | Histogram] = []
        gauge, counter = self._create_gauge, self._create_counter
        self.requests = counter("requests", "Finished requests.", "key", "status")
        self.retries = counter("retries", "Retries before the first response byte.")
        self.resumes = counter("resumes", "Streams resumed on another replica.")
        self.fallbacks = counter("fallbacks", "Requests served by the fallback.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens.", "key", "count")
        self._completion_tokens = counter("completion_tokens", "Completion tokens.", "key", "count")
        self._demand = gauge("demand", "Requests in flight or queued.")
        self._requests_waiting = gauge("requests_waiting", "Requests queued for a replica.")
        self._replicas_ready = gauge("replicas_ready", "Replicas that are ready for requests.")
        histogram = self._create_histogram
        self._version_weight = gauge("version_weight", "A canary step's percentages.", "version")
        self._version_requests = counter(
            "version_requests", "Requests during a canary.", "version", "outcome"
        )
        self._version_first_token = histogram(
            "version_first_token_seconds", "A stream's time to its first token.", "version"
        )
        self._version_duration = histogram(
            "version_duration_seconds", "The time to a response's end.", "version"
        )
        self._recorded_versions: set[str] = set()

    def render_text(self, *, with_process: bool = True, by_key: bool = False) -> bytes:
        merged = _MergedCollector(item._registry for item in (self, *self.list_included()))
        gateway_text = generate_latest(merged if by_key else _TotalsCollector(merged))
        return (
            generate_latest(self._process_registry) + gateway_text if with_process else gateway_text
        )

    def register_pool(self, pool: ReplicaPool) -> None:
        for counter in (self.retries, self.resumes, self.fallbacks):
            counter.labels(pool.name)  # start at 0, or increase() would miss the first increment
        self._demand.labels(pool.name).set_function(lambda: pool.demand)
        self._requests_waiting.labels(pool.name).set_function(lambda: len(pool.request_queue))
        self._replicas_ready.labels(pool.name).set_function(lambda: len(pool.ready_replicas))

    def remove_service_series(self, service_name: str) -> None:
        """Remove a service's series. This bounds cardinality, since tenants choose the names."""
        for family in self._families:
            family.remove_by_labels({"service": service_name})

    def record_usage(
        self, service_name: str, key_owner: str, usage: MeteredUsage, *, is_exact: bool
    ) -> None:
        labels = service_name, key_owner, "exact" if is_exact else "estimated"
        self._prompt_tokens.labels(*labels).inc(usage.prompt_tokens)
        self._completion_tokens.labels(*labels).inc(usage.completion_tokens or 0)

    def set_canary_route(self, service_name: str, route: CanaryRoute | None) -> None:
        """Export the weights. A canary's other series remain until the next canary starts."""
        self._version_weight.clear()
        if not route:
            return
        weights = {route.stable_version: 100 - route.weight, route.canary_version: route.weight}
        for version in self._recorded_versions - weights.keys():
            self._recorded_versions.remove(version)
            for family in self._version_requests, self._version_first_token, self._version_duration:
                family.remove_by_labels({"version": version})
        for version, weight in weights.items():
            self._recorded_versions.add(version)
            self._version_weight.labels(service_name, version).set(weight)
            for outcome in Outcome:
                self._version_requests.labels(service_name, version, outcome)

    def record_version_outcome(self, service_name: str, version: str, outcome: Outcome) -> None:
        if version in self._recorded_versions:  # a request may outlast its canary's series
            self._version_requests.labels(service_name, version, outcome).inc()

    def record_version_latency(
        self, service_name: str, version: str, sample: LatencySample
    ) -> None:
        if version not in self._recorded_versions:
            return
        self._version_duration.labels(service_name, version).observe(sample.total_seconds)
        if (seconds := sample.first_token_seconds) is not None:
            self._version_first_token.labels(service_name, version).observe(seconds)

    def _create_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        labels = ("service", *labels)
        gauge = Gauge(f"llmservice_gateway_{name}", description, labels, registry=self._registry)
        self._families.append(gauge)
        return gauge

    def _create_histogram(self, name: str, description: str, *labels: str) -> Histogram:
        histogram = Histogram(
            f"llmservice_gateway_{name}",
            description,
            ("service", *labels),
            registry=self._registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._families.append(histogram)
        return histogram

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        labels = ("service", *labels)
        counter = Counter(
            f"llmservice_gateway_{name}", description, labels, registry=self._registry
        )
        self._families.append(counter)
        return counter
