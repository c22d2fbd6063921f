"""The operator as the chart installs it, on a real control plane that has no kubelets."""

import json
import sys
import urllib.request
from pathlib import Path

from tests.operator.manifest_builders import REGISTRY
from tests.support.control_plane import LoopbackControlPlane, format_flags, reserve_free_port
from tests.support.kubectl import Kubectl
from tests.support.paths import CHART_DIRECTORY
from tests.support.shell import SetupError, run_command, wait_for

OPERATOR_COMMAND = (Path(sys.executable).with_name("llmservice"), "operator")
OPERATOR_SERVICE_ACCOUNT = "system:serviceaccount:llmservice:llmservice-operator"


class OperatorInstallation:
    """The operator runs as a process, with the chart's settings and service account."""

    def __init__(self, directory):
        self.control_plane = LoopbackControlPlane(directory)
        self.daemons = self.control_plane.daemons
        self.kubectl = Kubectl(
            self.control_plane.build_command("kubectl"), "llmservice", rollout_timeout_seconds=150
        )
        self.directory = directory
        self._ports = {}

    def start_cluster(self):
        rule = {
            "level": "Metadata",
            "users": [OPERATOR_SERVICE_ACCOUNT],
            "omitStages": ["ResponseComplete"],
        }
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}
        (self.directory / "audit-policy.json").write_text(json.dumps(policy))
        self.control_plane.start(
            *format_flags(audit_policy_file="audit-policy.json", audit_log_path="audit.log")
        )

    def run_helm(self, *arguments):
        return run_command(
            *self.control_plane.build_command("helm"), "--namespace=llmservice", *arguments
        )

    def install_chart(self, chart=CHART_DIRECTORY, *values):
        options = ("--install", "--create-namespace", "--reset-values")
        settings = (f"--set={value}" for value in (f"registry={REGISTRY}", *values))
        self.run_helm("upgrade", "llmservice", chart, *options, *settings)
        wait_for("the CRDs", lambda: self.kubectl("get", "llm,llmpool,llmusage", "--output=json"))

    def start_operator(self, *arguments, name="operator"):
        config, kubeconfig = self.directory / "config.yaml", self.directory / f"{name}.kubeconfig"
        config.write_text(
            self.kubectl.get("configmap", "llmservice-operator")["data"]["config.yaml"]
        )
        token = self.kubectl("create", "token", "llmservice-operator", "--duration=24h").strip()
        self.control_plane.write_kubeconfig(kubeconfig, {"token": token})
        self._ports[name] = reserve_free_port()
        settings = format_flags(config=config, health_port=self._ports[name])
        self.daemons.start(name, *build_operator_command(kubeconfig), *settings, *arguments)
        description = f"the operator (see {self.daemons.get_log_path(name)})"
        wait_for(description, lambda: self.fetch("/readyz", name) == "")

    def stop_operator(self):
        self.daemons.stop("operator")

    def fetch(self, path, name="operator"):
        """Return the body of GET `path` on the operator's health port."""
        url = f"http://127.0.0.1:{self._ports[name]}{path}"
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                return response.read().decode()
        except OSError as error:
            raise SetupError(f"GET {url} failed: {error}") from error

    def list_audited_writes(self, namespace=None):
        """Return the operator's write requests from the audit log, as (verb, resource)."""
        lines = (self.directory / "audit.log").read_text().split("\n")[:-1]
        return [
            (event["verb"], event["objectRef"]["resource"])
            for event in map(json.loads, lines)
            if event["verb"] not in ("get", "list", "watch")
            and namespace in (None, event["objectRef"].get("namespace"))
        ]


def build_operator_command(kubeconfig):
    """Build a command that uses `kubeconfig`, even if the tests themselves run in a pod."""
    return ("env", "--unset=KUBERNETES_SERVICE_HOST", f"KUBECONFIG={kubeconfig}", *OPERATOR_COMMAND)
