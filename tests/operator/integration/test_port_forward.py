"""`llmservice chat NAME`, through a real API server and a real proxy. The kubelet is a fake."""

import asyncio
import contextlib
import ssl
from asyncio.subprocess import PIPE

import pytest
import trustme
from aiohttp import web
from yarl import URL

from llm_core.contracts.container import PORT
from llm_operator.manifests.network import selects_router_pods
from tests.operator.fake_kubelet import (
    FAKE_NODE_NAME,
    bind_pod,
    build_minimal_service,
    create_object,
    report_pod_status,
    wait_for_new_pod,
)
from tests.operator.manifest_builders import SERVICE_NAME
from tests.operator.status_helpers import get_conditions
from tests.support.gateway import (
    DONE_EVENT,
    begin_stream,
    encode_text_event,
    run_gateway_with_backends,
)
from tests.support.shell import wait_for


class FakeKubelet:
    """Forwards every pod's port to one server, in the protocol of a container runtime."""

    def __init__(self, server):
        self.server, self.forwarded_ports, self.websockets = URL(server), [], []

    async def forward_port(self, request):
        port = int(request.query["port"])
        self.forwarded_ports.append((request.path.rpartition("/")[2], port))
        websocket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await websocket.prepare(request)
        self.websockets.append(websocket)
        for channel in (b"\0", b"\1"):
            await websocket.send_bytes(channel + port.to_bytes(2, "little"))
        reader, writer = await asyncio.open_connection(self.server.host, self.server.port)

        async def copy_responses():
            while data := await reader.read(4096):
                await websocket.send_bytes(b"\0" + data)
            await websocket.close()

        copy_task = asyncio.create_task(copy_responses())
        async for message in websocket:
            writer.write(message.data[1:])
        copy_task.cancel()
        writer.close()
        return websocket


@contextlib.asynccontextmanager
async def run_fake_node(kubectl, server):
    kubelet, tls = FakeKubelet(server), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    runner = web.ServerRunner(web.Server(kubelet.forward_port), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
    }
    metadata = {"name": FAKE_NODE_NAME}
    create_object(
        kubectl, {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
    )
    try:
        yield kubelet
    finally:
        await runner.cleanup()


@pytest.fixture
def start_router(kubectl):
    """Create a service at zero replicas. The function makes a router ready and returns its name."""
    kubectl.apply(build_minimal_service(replicas=0, router={}))
    wait_for("the first status", lambda: get_conditions(kubectl))

    def start():
        pod = wait_for_new_pod(kubectl, "router")
        bind_pod(kubectl, pod)
        report_pod_status(kubectl, pod, ready=True)
        wait_for(
            "the Service to select routers",
            lambda: selects_router_pods(kubectl.get("service", SERVICE_NAME)),
        )
        return pod

    return start


@pytest.fixture
async def start_chat(installation, kubectl):
    processes = []

    async def start(*args):
        command = installation.control_plane.build_command("llmservice")
        argv = [*command, "-n", kubectl.namespace, "chat", *args]
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        processes.append(await asyncio.create_subprocess_exec(*argv, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def read_error_line(process):
    _, stderr = await process.communicate(b"Hi\n")
    assert process.returncode == 1
    assert b"Traceback" not in stderr
    return stderr.decode().splitlines()[-1]


async def test_chat_with_api_key_waits_for_replica_streams_and_reconnects_to_new_router(
    kubectl, start_router, start_chat
):
    first_chunk_printed = asyncio.Event()

    async def respond_with_pause(request, body):
        response = await begin_stream(request, encode_text_event("Bon"))
        await first_chunk_printed.wait()
        await response.write(encode_text_event("jour") + DONE_EVENT)
        return response

    async with (
        asyncio.timeout(300),
        run_gateway_with_backends(1, "--api-keys=sesame") as (router, model),
        run_fake_node(kubectl, router.url) as kubelet,
    ):
        first = start_router()
        assert "requires an API key; set LLMSERVICE_KEY" in await read_error_line(
            await start_chat(SERVICE_NAME)
        )

        model.handler, model.probe_status = respond_with_pause, 503
        await router.wait_for_metric("replicas_ready", 0, service="main")
        process = await start_chat(f"llm/{SERVICE_NAME}", "--token=sesame")
        process.stdin.write(b"Hello\n")
        await router.wait_for_metric("requests_waiting", 1, service="main")
        model.probe_status = 200
        assert await process.stdout.readexactly(3) == b"Bon"
        first_chunk_printed.set()
        assert await process.stdout.readline() == b"jour\n"
        assert kubelet.forwarded_ports[-1] == (first, PORT)

        second = start_router()
        kubectl("delete", "pod", first, "--wait=false")
        await kubelet.websockets[-1].close()
        stdout, stderr = await process.communicate(b"Again\n")
        assert stdout == b"Bonjour\n"
        assert b"requests may be queued" in stderr
        assert kubelet.forwarded_ports[-1] == (second, PORT)
        contents = [message["content"] for message in model.bodies[-1]["messages"]]
        assert contents == ["Hello", "Bonjour", "Again"]


async def test_chat_reports_cause_of_each_connection_failure(
    installation, kubectl, start_router, start_chat, tmp_path
):
    assert f"no LLMService {SERVICE_NAME}s in the namespace" in await read_error_line(
        await start_chat(f"{SERVICE_NAME}s")
    )
    assert f"{SERVICE_NAME} has no ready pod (" in await read_error_line(
        await start_chat(SERVICE_NAME)
    )

    start_router()  # on a node that does not exist
    assert "cannot forward to the pod" in await read_error_line(await start_chat(SERVICE_NAME))

    kubeconfig, token = tmp_path / "config", kubectl("create", "token", "default").strip()
    installation.control_plane.write_kubeconfig(kubeconfig, {"token": token})
    as_tenant = (SERVICE_NAME, f"--kubeconfig={kubeconfig}")
    assert 'cannot list resource "llmservices"' in await read_error_line(
        await start_chat(*as_tenant)
    )

    kubectl("create", "role", "reader", "--verb=get,list", "--resource=llm,services,pods")
    account = f"{kubectl.namespace}:default"
    kubectl("create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={account}")
    check = ("auth", "can-i", "list", "pods", f"--as=system:serviceaccount:{account}")
    wait_for("the role", lambda: kubectl(*check))
    assert "get and create pods/portforward" in await read_error_line(await start_chat(*as_tenant))
