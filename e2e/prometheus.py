"""A real Prometheus in a pod, configured from the chart's PodMonitors and alerting rules."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

import yaml
from pydantic.alias_generators import to_snake

from e2e.cluster.base import LocalCluster
from e2e.install import NAMESPACE, REGISTRY, get_installed_image
from llm_operator.kube.kinds import POD, KubeObject
from tests.support.binaries import ensure_binary
from tests.support.kubectl import Kubectl
from tests.support.llmservices import METRICS_TOKEN
from tests.support.paths import CHART_DIRECTORY, MODELS_DIRECTORY, NODE_MODELS_PATH
from tests.support.shell import run_command

_NAME = "prometheus"
_PORT = 9090
_SCRAPE_INTERVAL = "3s"


@dataclass(frozen=True)
class PrometheusClient:
    kubectl: Kubectl

    def query(self, expression: str) -> list[KubeObject]:
        """Run an instant query, and return the series whose value is not NaN."""
        results = self.get(f"query?{urlencode({'query': expression})}")["result"]
        return [series for series in results if series["value"][1] != "NaN"]

    def get(self, route: str) -> KubeObject:
        body = self.kubectl.fetch_from_pod(_NAME, _PORT, f"/api/v1/{route}")
        data: KubeObject = json.loads(body)["data"]
        return data


@contextmanager
def start_prometheus(cluster: LocalCluster, kubectl: Kubectl) -> Iterator[PrometheusClient]:
    # MODELS_DIRECTORY is the only host directory that every node mounts.
    directory = MODELS_DIRECTORY / f"{kubectl.namespace}-{_NAME}"
    directory.mkdir()
    try:
        shutil.copy(ensure_binary(_NAME), directory)
        for name, content in _build_config_files(cluster).items():
            (directory / name).write_text(json.dumps(content))
        run_command("chmod", "-R", "a+rX", directory)
        account = f"--serviceaccount={kubectl.namespace}:default"
        kubectl("create", "clusterrolebinding", directory.name, "--clusterrole=view", account)
        kubectl.create(_build_pod(get_installed_image(cluster, "operator"), directory.name))
        kubectl("wait", f"pod/{_NAME}", "--for=condition=Ready", "--timeout=5m")
        yield PrometheusClient(kubectl)
    finally:
        kubectl(
            "delete", f"pod/{_NAME}", f"clusterrolebinding/{directory.name}", "--ignore-not-found"
        )
        shutil.rmtree(directory)


def _build_config_files(cluster: LocalCluster) -> dict[str, KubeObject]:
    values = f"--set=registry={REGISTRY},monitoring.podMonitor=true,monitoring.alerts=true"
    release = (
        "llmservice",
        CHART_DIRECTORY,
        f"--namespace={NAMESPACE}",
        "--set=gateway.enabled=true",
    )
    rendered = run_command(*cluster.build_command("helm"), "template", *release, values)
    manifests = list(yaml.safe_load_all(rendered))
    (rules,) = (manifest["spec"] for manifest in manifests if manifest["kind"] == "PrometheusRule")
    monitors = [manifest for manifest in manifests if manifest["kind"] == "PodMonitor"]
    settings = {
        "global": {"scrape_interval": _SCRAPE_INTERVAL, "evaluation_interval": _SCRAPE_INTERVAL},
        "rule_files": ["rules.yml"],
        "scrape_configs": [job for monitor in monitors for job in _build_scrape_jobs(monitor)],
    }
    return {"prometheus.yml": settings, "rules.yml": rules}


def _build_scrape_jobs(monitor: KubeObject) -> Iterator[KubeObject]:
    """Translate a PodMonitor into scrape jobs, as the Prometheus Operator does."""
    metadata, spec = monitor["metadata"], monitor["spec"]
    namespace_selector = spec.get("namespaceSelector", {"matchNames": [metadata["namespace"]]})
    discovery = {
        "role": "pod",
        "namespaces": {"names": namespace_selector.get("matchNames", [])},
        "selectors": [{"role": "pod", "label": _format_selector(spec["selector"])}],
    }
    for index, endpoint in enumerate(spec["podMetricsEndpoints"]):
        port = ["__meta_kubernetes_pod_container_port_name"]
        relabelings = [
            {"action": "keep", "sourceLabels": port, "regex": endpoint["port"]},
            {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
            {"sourceLabels": ["__meta_kubernetes_pod_name"], "targetLabel": "pod"},
            *endpoint.get("relabelings", []),
        ]
        credentials = {"authorization": {"credentials": METRICS_TOKEN}}
        yield {
            **(credentials if "authorization" in endpoint else {}),
            "job_name": f"{metadata['name']}/{index}",
            "kubernetes_sd_configs": [discovery],
            "metrics_path": endpoint.get("path", "/metrics"),
            "honor_labels": endpoint.get("honorLabels", False),
            "relabel_configs": _to_snake_case(relabelings),
            "metric_relabel_configs": _to_snake_case(endpoint.get("metricRelabelings", [])),
        }


def _format_selector(selector: KubeObject) -> str:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", []):
        requirement = f" {term['operator'].lower()} ({','.join(term.get('values', []))})"
        terms.append(term["key"] + ("" if term["operator"] == "Exists" else requirement))
    return ",".join(terms)


def _to_snake_case(relabelings: list[KubeObject]) -> list[KubeObject]:
    return [
        {to_snake(key): value for key, value in relabeling.items()} for relabeling in relabelings
    ]


def _build_pod(image: str, directory: str) -> KubeObject:
    container = {
        "name": _NAME,
        "image": image,
        "workingDir": f"/{_NAME}",
        "command": [f"./{_NAME}", "--storage.tsdb.path=/tmp/data"],
        "volumeMounts": [{"name": _NAME, "mountPath": f"/{_NAME}", "readOnly": True}],
        "readinessProbe": {"httpGet": {"path": "/-/ready", "port": _PORT}, "periodSeconds": 1},
        "resources": {"requests": {"cpu": "50m"}},
    }
    volume = {"name": _NAME, "hostPath": {"path": f"{NODE_MODELS_PATH}/{directory}"}}
    spec = {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 1}
    return {**POD.type_meta, "metadata": {"name": _NAME}, "spec": spec}
