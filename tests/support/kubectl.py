"""A kubectl wrapper that takes and returns Kubernetes objects as dictionaries."""

import json
import subprocess
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from llm_operator.kube.kinds import KubeObject
from tests.support.shell import CommandArg, run_command, wait_for


@dataclass(frozen=True)
class Kubectl:
    command: Sequence[CommandArg]
    namespace: str = "default"
    rollout_timeout_seconds: float = 600
    """The timeout of waits for a service's status or pods."""

    def __call__(self, *arguments: CommandArg, stdin: str = "") -> str:
        return run_command(*self.build_command(*arguments), stdin=stdin)

    def build_command(self, *arguments: CommandArg) -> list[CommandArg]:
        return [*self.command, f"--namespace={self.namespace}", *arguments]

    def get(self, kind: str, name: str) -> KubeObject:
        """Return the object, or an empty dictionary if it does not exist."""
        flags = ("--output=json", "--show-managed-fields", "--ignore-not-found")
        live: KubeObject = json.loads(self("get", kind, name, *flags) or "{}")
        return live

    def list_objects(self, kinds: str, *flags: str) -> list[KubeObject]:
        items: list[KubeObject] = json.loads(self("get", kinds, "--output=json", *flags))["items"]
        return items

    def watch(self, kind: str, name: str, *, timeout_seconds: float) -> Iterator[KubeObject]:
        """Yield the object's current state and each later one. Polling would miss some."""
        flags = (
            "--watch",
            '--output=jsonpath={@}{"\\n"}',
            f"--request-timeout={ceil(timeout_seconds)}s",
        )
        # Given a name, kubectl would miss a change between its initial read and its watch.
        command = self.build_command("get", kind, f"--field-selector=metadata.name={name}", *flags)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield from map(json.loads, process.stdout or ())
            finally:
                process.kill()

    def apply(self, manifest: KubeObject, *flags: str) -> None:
        self("apply", "--filename=-", *flags, stdin=json.dumps(manifest))

    def create(self, manifest: KubeObject) -> str:
        """Create the object and return its name, which the API server may have generated."""
        output = "--output=jsonpath={.metadata.name}"
        return self("create", "--filename=-", output, stdin=json.dumps(manifest))

    def apply_secret(self, name: str, entries: dict[str, str]) -> None:
        metadata = {"name": name}
        data = {key: b64encode(text.encode()).decode() for key, text in entries.items()}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})

    def fetch_from_pod(self, pod: str, port: int, path: str) -> str:
        """GET `path` from a pod through the API server's proxy, and return the body."""
        return self(
            "get", f"--raw=/api/v1/namespaces/{self.namespace}/pods/{pod}:{port}/proxy{path}"
        )

    def patch(self, kind: str, name: str, patch: KubeObject, *flags: str) -> None:
        self("patch", kind, name, "--type=merge", f"--patch={json.dumps(patch)}", *flags)

    def create_quota(self, name: str, limits: str) -> None:
        """Create a ResourceQuota, and wait for its usage, without which admission rejects pods."""
        self("create", "quota", name, f"--hard={limits}")
        wait_for(f"the usage of {name}", lambda: self.get("quota", name)["status"].get("used"))

    def create_namespace(self, **labels: str) -> Self:
        """Create a namespace, and wait for the ServiceAccount that its pods need.

        A ReplicaSet keeps the first error of its pod creations, which would mask any later one.
        """
        metadata = {"generateName": "test-", "labels": labels}
        name = self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        kubectl = replace(self, namespace=name)
        wait_for("the default ServiceAccount", lambda: kubectl.get("serviceaccount", "default"))
        return kubectl

    def delete_namespace(self) -> None:
        """Delete the namespace, waiting only for its pods to release their resources."""
        self("delete", "namespace", self.namespace, "--wait=false", "--ignore-not-found")
        self("delete", "pods", "--all", "--now")
