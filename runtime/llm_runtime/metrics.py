"""The Prometheus metrics that `/metrics` exports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS_SECONDS = (
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
    600,
)


class RuntimeMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_gauge(name: str, documentation: str) -> Gauge:
            return Gauge(f"llmservice_{name}", documentation, registry=registry)

        def create_counter(name: str, documentation: str, *labels: str) -> Counter:
            return Counter(f"llmservice_{name}", documentation, labels, registry=registry)

        def create_latency_histogram(name: str, documentation: str, *labels: str) -> Histogram:
            return Histogram(
                f"llmservice_{name}_seconds",
                documentation,
                labels,
                registry=registry,
                buckets=_LATENCY_BUCKETS_SECONDS,
            )

        self.running = create_gauge("requests_running", "Sequences running in the engines.")
        self.waiting = create_gauge("requests_waiting", "Requests in the queue.")
        self.cache_usage = create_gauge("cache_usage_ratio", "Fraction of the KV cache in use.")
        self.requests = create_counter(
            "requests", "Finished requests. Status 499 is a client disconnect.", "path", "status"
        )
        self.prompt_tokens = create_counter("prompt_tokens", "Prompt tokens processed.")
        self.cached_tokens = create_counter(
            "cached_prompt_tokens", "Prompt tokens found in the prefix cache."
        )
        self.generated_tokens = create_counter("generated_tokens", "Completion tokens generated.")
        self.drafted_tokens = create_counter(
            "lookahead_drafted_tokens", "Draft tokens proposed by lookahead decoding."
        )
        self.accepted_tokens = create_counter(
            "lookahead_accepted_tokens", "Draft tokens accepted by the model."
        )
        self.queue_time = create_latency_histogram("queue", "Time spent in the queue.")
        self.first_token_time = create_latency_histogram(
            "first_token", "Time from entering the queue to the first token."
        )
        self.response_time = create_latency_histogram(
            "reply", "Time from entering the queue to the last token."
        )
        self.loaded_models = create_gauge("loaded_models", "A repository's models on the device.")
        self.weight_cache_bytes = create_gauge(
            "weight_cache_bytes", "Host memory of a repository's cached weights and tokenizers."
        )
        self.model_load_time = create_latency_histogram(
            "model_load", "Time to load one of a repository's models.", "source"
        )
