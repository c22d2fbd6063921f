"""Clients that send requests to a service's in-cluster URL from another pod."""

import json
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from e2e.pods.http_client import ClientRequest, RecordedResponse
from llm_operator.kube.kinds import POD, KubeObject
from tests.support.kubectl import Kubectl
from tests.support.paths import POD_PROGRAMS_DIRECTORY
from tests.support.shell import SetupError, wait_for

_POD_LIFETIME_SECONDS = 1800
_RESULTS_FILE = "/tmp/results"


def build_chat_request(prompt: str = "Count to 20.", **settings: Any) -> ClientRequest:
    """Build a short, greedy, streaming chat request. `settings` override its body's fields."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8, "temperature": 0}
    return ClientRequest("/v1/chat/completions", body | {"stream": True} | settings)


@dataclass
class LoadResults:
    responses: list[RecordedResponse] = field(default_factory=list, repr=False)

    @property
    def success_counts(self) -> Counter[str | None]:
        """The number of complete, successful responses for each model name."""
        return Counter(response.model for response in self.responses if not response.error)

    @property
    def errors(self) -> list[str]:
        return [response.error for response in self.responses if response.error]

    def wait_for_response_from(self, model: str) -> None:
        """Wait for one more successful response from `model`."""
        previous_count = self.success_counts[model]
        wait_for(
            f"a response from {model}",
            lambda: self.success_counts[model] > previous_count,
            timeout_seconds=300,
        )


@dataclass(frozen=True)
class ServiceClient:
    """Sends requests to `url` with `api_key`, by running programs in `pod`."""

    kubectl: Kubectl
    pod: str
    url: str
    api_key: str = ""

    def stream_with_sdk(self, prompt: str, *, max_tokens: int = 96) -> Iterator[str]:
        """Yield the text deltas of a chat completion that the openai SDK requests."""
        with self._run_program("sdk", prompt, str(max_tokens)) as process:
            yield from map(json.loads, process.stdout or ())

    def send(
        self, request: ClientRequest, *, on_first_chunk: Callable[[], object] = lambda: None
    ) -> RecordedResponse:
        """Send `request` once, calling `on_first_chunk` when a stream's first delta arrives."""
        responses: list[RecordedResponse] = []
        with self._run_program("call", _serialize_request(request)) as process:
            for response in map(_parse_response, process.stdout or ()):
                if not responses and not response.ended_at:
                    on_first_chunk()
                responses.append(response)
        return responses[-1]

    @contextmanager
    def run_steady_load(
        self, *requests: ClientRequest, client_count: int = 2
    ) -> Iterator[LoadResults]:
        """Send `requests` round-robin. Exiting waits for those in flight and records them too."""
        results = LoadResults()
        with self._run_program(
            "load", str(client_count), *map(_serialize_request, requests or [build_chat_request()])
        ) as process:

            def record_responses() -> None:
                for line in process.stdout or ():
                    results.responses.append(_parse_response(line))

            recorder = threading.Thread(target=record_responses)
            recorder.start()
            try:
                yield results
            finally:
                assert process.stdin
                process.stdin.close()
                recorder.join()

    @contextmanager
    def run_detached_load(
        self, requests: Sequence[ClientRequest], client_count: int, seconds: int
    ) -> Iterator[LoadResults]:
        """Run load for `seconds` in the pod's background, so it survives an API server outage.

        Exiting waits for the load to end, and only then fills in the results.
        """
        load_command = self._build_command(
            "load", str(client_count), *map(_serialize_request, requests)
        )
        partial_file = f"{_RESULTS_FILE}.part"
        pipeline = f'sleep {seconds} | "$@" >{partial_file} && mv {partial_file} {_RESULTS_FILE}'
        script = f"({pipeline}) >&- 2>&- &"
        self.kubectl("exec", self.pod, "--", "sh", "-c", script, "sh", *load_command)
        results = LoadResults()
        yield results
        read_command = ("exec", self.pod, "--", "cat", _RESULTS_FILE)
        lines = wait_for(
            "the load to end", lambda: self.kubectl(*read_command), timeout_seconds=seconds + 600
        )
        results.responses += map(_parse_response, lines.splitlines())

    def _build_command(self, name: str, *arguments: str) -> list[str]:
        return ["python3", "-u", "-m", f"e2e.pods.{name}", self.url, self.api_key, *arguments]

    @contextmanager
    def _run_program(self, name: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
        program = self._build_command(name, *arguments)
        command = self.kubectl.build_command("exec", "--stdin", self.pod, "--", *program)
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
            yield process
        if process.returncode:
            raise SetupError(f"{name}.py exited with status {process.returncode} for {self.url}")


@dataclass(frozen=True)
class ClientPod:
    kubectl: Kubectl
    name: str

    def connect_to_service(self, service: str, api_key: str = "") -> ServiceClient:
        """Return a client for the service's `status.url`, waiting until that is set."""
        url = wait_for("status.url", lambda: self._get_status(service).get("url"))
        return self.connect_to_url(url.removesuffix("/v1"), api_key)

    def connect_to_url(self, url: str, api_key: str = "") -> ServiceClient:
        return ServiceClient(self.kubectl, self.name, url, api_key)

    def _get_status(self, service: str) -> KubeObject:
        status: KubeObject = self.kubectl.get("llm", service).get("status", {})
        return status


@contextmanager
def start_client_pod(
    kubectl: Kubectl, image: str, *, seconds: int = _POD_LIFETIME_SECONDS
) -> Iterator[ClientPod]:
    """Start an idle pod with the programs of e2e/pods mounted, and delete it on exit."""
    programs = {path.name: path.read_text() for path in POD_PROGRAMS_DIRECTORY.glob("*.py")}
    metadata = {"generateName": "client-"}
    name = kubectl.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": programs}
    )
    try:
        kubectl.create(_build_idle_pod(name, image, seconds))
        kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=5m")
        yield ClientPod(kubectl, name)
    finally:
        kubectl("delete", "pod,configmap", name, "--wait=false", "--ignore-not-found")


def _build_idle_pod(name: str, image: str, seconds: int) -> KubeObject:
    security_context = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {
        "name": "client",
        "image": image,
        "command": ["sleep", str(seconds)],
        "workingDir": "/programs",
        "volumeMounts": [{"name": "programs", "mountPath": "/programs/e2e/pods"}],
        # Without a CPU request, a busy engine would starve it.
        "resources": {"requests": {"cpu": "50m"}},
        "securityContext": security_context,
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "programs", "configMap": {"name": name}}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    return {**POD.type_meta, "metadata": {"name": name}, "spec": spec}


def _serialize_request(request: ClientRequest) -> str:
    return json.dumps(asdict(request))


def _parse_response(line: str) -> RecordedResponse:
    return RecordedResponse(**json.loads(line))
