import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.sizing.inspection import InspectionRequest
from llm_core.sizing.pinning import inspect_and_pin
from tests.support.servers import SMOLLM_REPOSITORY

COMMIT = "a" * 40
ERROR_RESPONSES = {
    "gated/resolve": (403, "GatedRepo"),
    "absent": (404, "RepoNotFound"),
    "revision/v9": (404, "RevisionNotFound"),
    "broken": (400, ""),
}


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory` as every repository, except for the paths in ERROR_RESPONSES."""

    def do_GET(self):
        root = self.server.directory
        for fragment, (status, code) in ERROR_RESPONSES.items():
            if fragment in self.path:
                return self.send_body(status, b"", {"X-Error-Code": code})
        if self.path.startswith("/api/"):
            files = [{"rfilename": str(path.relative_to(root))} for path in root.rglob("*.*")]
            return self.send_body(
                200, json.dumps({"id": "x", "sha": COMMIT, "siblings": files}).encode()
            )
        path = root / self.path.partition("/resolve/")[2].partition("/")[2]
        start, end = 0, path.stat().st_size - 1
        if span := self.headers["Range"]:
            start, end = map(int, span.removeprefix("bytes=").split("-"))
        etag = hashlib.sha1(bytes(path)).hexdigest()
        headers = {"X-Repo-Commit": COMMIT, "ETag": etag, "X-Linked-Size": path.stat().st_size}
        with path.open("rb") as file:
            file.seek(start)
            return self.send_body(200, file.read(min(end - start + 1, 2**20)), headers)

    do_HEAD = do_GET  # noqa: N815

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent_bytes += self.wfile.write(body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.directory, server.sent_bytes = (
            write_model(tmp_path / "repo", CONFIGS["Llama-2-13B"]),
            0,
        )
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_hub_report_equals_local_directory_report(inspect, smollm):
    assert inspect(SMOLLM_REPOSITORY, "T4") == inspect(smollm, "T4")
    assert inspect(SMOLLM_REPOSITORY).parameters == 134_515_008


def test_hub_source_fetches_only_headers(inspect, hub):
    assert inspect("org/llama", "A10", 1) == inspect(hub.directory, "A10", 1)
    assert hub.sent_bytes < 2**20


def test_hub_source_accepts_revision_and_subdirectory(inspect, hub):
    write_model(hub.directory / "small", CONFIGS["Llama-2-7B"])
    report = inspect("/data/model", mounts={"/data/model": "org/llama@v1:small"})
    assert report.parameters == inspect("Llama-2-7B").parameters


def test_preflight_resolves_revision_to_commit(hub):
    def inspect_revision(revision):
        return inspect_and_pin(
            InspectionRequest([], {}, mounts={"/data/model": f"org/llama@{revision}:"})
        )

    report = inspect_revision("main")
    assert (report.fits, report.commit, report.fingerprint) == (True, COMMIT, None)
    assert inspect_revision("v9").reason == "BadModelFiles"
    assert inspect_revision("broken").reason == "CannotCheck"


def test_hub_bin_file_is_sized_from_file_size(inspect, hub):
    for path in hub.directory.glob("model*"):
        path.unlink()
    (hub.directory / "pytorch_model.bin").write_bytes(bytes(2000))
    assert inspect("org/llama").parameters == 1000


@pytest.mark.parametrize(
    ("source", "fits", "message"),
    [
        ("org/gated", False, "is gated"),
        ("org/absent", False, "neither a local directory nor a model on the hub"),
        ("org/llama@v9", False, "has no branch, tag or commit v9"),
        ("org/llama:other", False, "org/llama/other has no config.json"),
        ("org/broken", None, "the hub request failed"),
    ],
)
def test_hub_rejection_is_distinguished_from_hub_failure(inspect, hub, source, fits, message):
    report = inspect(source)
    assert report.fits is fits
    assert message in report.message


def test_hub_error_names_missing_shard(inspect, hub):
    (shard := max(hub.directory.glob("*.safetensors"))).unlink()
    assert f"has no {shard.name}" in inspect("org/llama").message


def test_hub_model_has_its_sentence_transformers_limit(inspect, hub):
    (hub.directory / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    assert inspect("org/embedder").model_context == 256


def test_hub_config_with_a_bom_is_rejected(inspect, hub):
    path = hub.directory / "config.json"
    path.write_text(path.read_text(), "utf-8-sig")
    assert "org/llama/config.json starts with a byte-order mark" in inspect("org/llama").message


def test_hub_gguf_repository_is_named(inspect, hub):
    (hub.directory / "config.json").rename(hub.directory / "model.gguf")
    assert "org/llama is in GGUF format" in inspect("org/llama").message


def test_preflight_fingerprints_the_base_model_of_a_real_repository():
    mounts = {"/data/model": f"{SMOLLM_REPOSITORY}@main:"}
    report = inspect_and_pin(InspectionRequest([], {}, mounts=mounts))
    assert report.commit
    assert report.base_fingerprint
