"""Real runtimes for tests, and the models that they serve."""

import contextlib
import json
import time
from pathlib import Path

import openai
import psutil
import requests
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from llm_cli.local_server import LocalServer
from tests.support.fork_server.client import can_fork, get_fork_server

SMOLLM_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The name contains "content", which naive clients search chunks for. With float32, greedy sampling
# breaks near ties identically on every CPU.
SHARED_SETTINGS = {"MODEL_ID": "content-writer", "DTYPE": "float32"}


def download_model(repository=SMOLLM_REPOSITORY):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=["onnx/*"]))


def create_symlink_copy(source, directory):
    """Copy a model directory as symlinks, so that a test can replace its files cheaply."""
    directory.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.is_file():
            (directory / path.name).symlink_to(path.resolve())
    return directory


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.02)
    return result


def get_engine_processes(server):
    """Return the engine's processes, without multiprocessing's resource trackers."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def build_user_messages(text):
    return [{"role": "user", "content": text}]


def read_sse_events(response):
    """Return the JSON events of a stream, and assert that it ends with [DONE]."""
    *lines, last = [line for line in response.iter_lines() if line]
    assert last == b"data: [DONE]"
    return [json.loads(line.removeprefix(b"data: ")) for line in lines]


class RuntimeServer(LocalServer):
    @property
    def sdk(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "none",
            max_retries=0,
            _strict_response_validation=True,
        )

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def post(self, path, body=None, **options):
        options.setdefault("headers", {"Authorization": f"Bearer {self.api_key}"})
        return requests.post(self.url + path, json=body, timeout=300, **options)

    def post_chat(self, text="Tell me about Paris.", **fields):
        """Send a chat request, short and greedy by default, and return the HTTP response."""
        body = {"messages": build_user_messages(text), "max_tokens": 12, "temperature": 0, **fields}
        return self.post("/v1/chat/completions", body, stream=bool(fields.get("stream")))

    def get_chat_content(self, *args, **fields):
        response = self.post_chat(*args, **fields)
        assert response.ok, response.text
        return response.json()["choices"][0]["message"]["content"]

    def count_cached_tokens(self, text, key, headers=None, **fields):
        """Send a chat with `key`, and return how much of its prompt was in the prefix cache."""
        body = {"messages": build_user_messages(text), "max_tokens": 1, **fields}
        headers = {"Authorization": f"Bearer {key}", **(headers or {})}
        response = self.post("/v1/chat/completions", body, headers=headers)
        assert response.ok, response.text
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"llmservice_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        wait_until(
            lambda: self.get_metric("requests_running") + self.get_metric("requests_waiting") == 0
        )


class ForkedRuntimeServer(RuntimeServer):
    def _spawn_process(self, command, environment):
        fork_server = get_fork_server(environment.get("ENGINE", "vllm"))
        return fork_server.spawn(command, environment, self._log_file)


@contextlib.contextmanager
def start_runtime(directory, *args, cold_start=False, is_repository=False, **environment):
    """Start a runtime on a free port, and yield it once it is ready.

    It is forked from a process that has imported the engine, unless `cold_start` is set. Set that
    to test imports, their order or the memory that they take, and on a GPU.
    """
    is_forked = not cold_start and can_fork(environment)
    server_class = ForkedRuntimeServer if is_forked else RuntimeServer
    flag = "--model-repository" if is_repository else "--model-path"
    with server_class([flag, str(directory), *map(str, args)], environment) as runtime:
        try:
            runtime.wait_until_ready()
            yield runtime
        finally:
            print(runtime.log)  # shown if the test fails
            runtime.process.terminate()  # __exit__ sends a second signal, which skips draining
            # Two signals that are pending at once count as one.
            wait_until(lambda: runtime.process.poll() is not None or "Draining" in runtime.log)


def find_request_records(log, request_id):
    """Return the request log's records that have `request_id`."""
    lines = (line for line in log.splitlines(keepends=True) if line.endswith("}\n"))
    records = (json.loads(line) for line in lines if line.startswith('{"time":'))
    return [record for record in records if record["request_id"] == request_id]
