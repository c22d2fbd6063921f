"""Real store servers on loopback, and an environment that points every client at them."""

import os
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import pytest

from llm_core.model_files.stores.urls import StoreLocation
from llm_core.sizing import pinning
from llm_core.sizing.inspection import InspectionRequest, inspect_model
from tests.support import store_servers
from tests.support.binaries import ensure_binary
from tests.support.control_plane import reserve_free_port
from tests.support.daemons import DaemonManager
from tests.support.shell import wait_for


@pytest.fixture(scope="session")
def closed_endpoint():
    return f"http://127.0.0.1:{reserve_free_port()}"


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(autouse=True)
def isolate_clients(monkeypatch, tmp_path, closed_endpoint):
    """Hide the developer's credentials, and keep every request on loopback."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "DOCKER_", "MODELSCOPE_", "ORAS_", "XDG_CACHE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_endpoint)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", closed_endpoint)
    monkeypatch.setattr(pinning, "SETTLE_SECONDS", 0)


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    daemons = DaemonManager(tmp_path_factory.mktemp("servers"))
    store_servers.write_server_configs(daemons.directory)
    yield daemons
    daemons.stop_all()


@pytest.fixture(scope="module")
def s3_endpoint(daemons):
    ports = [reserve_free_port() for _ in range(store_servers.S3_PORT_COUNT)]
    arguments = store_servers.build_s3_arguments(str(daemons.directory), "127.0.0.1", ports)
    daemons.start("s3", ensure_binary("weed"), *arguments, cwd=daemons.directory)
    wait_for("the S3 server", lambda: is_listening(ports[0]))
    return f"http://127.0.0.1:{ports[0]}"


@pytest.fixture
def upload(s3_endpoint, isolate_clients, monkeypatch):
    """Return a function that uploads a directory under a prefix, and returns its URL."""
    for name, value in {**store_servers.S3_CREDENTIALS, "AWS_ENDPOINT_URL_S3": s3_endpoint}.items():
        monkeypatch.setenv(name, value)
    client, default_prefix = botocore.session.Session().create_client("s3"), uuid.uuid4().hex

    def upload_directory(directory, prefix=default_prefix, bucket="models"):
        if bucket not in {entry["Name"] for entry in client.list_buckets()["Buckets"]}:
            client.create_bucket(Bucket=bucket)
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            key = f"{prefix}/{path.relative_to(directory)}"
            client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return StoreLocation(f"s3://{bucket}", prefix).url

    return upload_directory


@pytest.fixture(scope="module")
def start_registry(daemons):
    """Return a function that starts a registry and returns its host. They share their storage."""

    def start(auth=None):
        port = reserve_free_port()
        host, config_path = f"127.0.0.1:{port}", daemons.directory / f"registry-{port}.json"
        storage = str(daemons.directory / "registry")
        config_path.write_text(store_servers.build_registry_config(storage, host, auth))
        command = (store_servers.find_registry_binary(), "serve", config_path)
        daemons.start(f"registry-{port}", *command, cwd=daemons.directory)
        wait_for("the registry", lambda: is_listening(port))
        return host

    return start


@pytest.fixture
def serve_http():
    """Return a function that serves `respond(request) -> (status, headers, body)`."""
    servers = []

    def serve(respond):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = respond(self)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def do_POST(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return f"127.0.0.1:{server.server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def model_directory(tmp_path):
    return store_servers.write_small_model(tmp_path / "source/chat")


@pytest.fixture
def inspect():
    return lambda source, *flags: inspect_model(
        InspectionRequest([f"--model-path={source}", *flags], {})
    )


@pytest.fixture
def run_preflight():
    def run(url, previous_check=None):
        request = InspectionRequest([], {}, mounts={"/data/model": url})
        return pinning.inspect_and_pin(request, previous_check)

    return run


@pytest.fixture
def read_files():
    return lambda directory: {path.name: path.read_bytes() for path in directory.glob("[!.]*")}
