"""Samples the resident memory of the operator, gateway, router and model pods."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.support.kubectl import Kubectl

_COLUMN_COUNT = 8


@dataclass
class MemorySampler:
    kubectl: Kubectl
    nodes: list[str]
    namespaces: list[str]
    _samples: dict[float, dict[str, float]] = field(default_factory=dict)

    def record_sample(self, minute: float) -> None:
        self._samples[minute] = dict(self._read_resident_mib())

    def format_table(self) -> Iterator[list[str]]:
        """Yield a header, and evenly spaced samples of each pod that existed throughout."""
        minutes = list(self._samples)
        columns = range(_COLUMN_COUNT)
        shown_minutes = sorted(
            {minutes[column * (len(minutes) - 1) // columns[-1]] for column in columns}
        )
        yield ["MiB resident, at minute", *(f"{minute:.1f}" for minute in shown_minutes)]
        samples = [self._samples[minute] for minute in shown_minutes]
        for pod in sorted(samples[0].keys() & samples[-1].keys()):
            yield [pod, *(f"{sample[pod]:.0f}" if pod in sample else "" for sample in samples)]

    def _read_resident_mib(self) -> Iterator[tuple[str, float]]:
        for node in self.nodes:
            summary = self.kubectl("get", f"--raw=/api/v1/nodes/{node}/proxy/stats/summary")
            for pod in json.loads(summary)["pods"]:
                name, namespace = pod["podRef"]["name"], pod["podRef"]["namespace"]
                rss_bytes = pod.get("memory", {}).get("rssBytes")
                if rss_bytes and namespace in self.namespaces and not name.startswith("client-"):
                    yield name, rss_bytes / 2**20
