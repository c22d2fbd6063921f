"""Connects to a service from outside its cluster, as `kubectl port-forward` does.

The API server's plain proxy would be simpler, but it drops the Authorization header.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from http import HTTPStatus

import aiohttp

from llm_cli.cluster.connection import ClusterConnection, KubeOptions, connect_to_cluster
from llm_cli.cluster.services import summarize_service
from llm_operator.errors import ClusterError
from llm_operator.kube.accessors import is_ready, is_terminating
from llm_operator.kube.kinds import POD, SERVICE, KubeObject, ObjectKey, get_key

# A message's first byte is its channel. A channel's first message contains only the port number.
_WEBSOCKET_PROTOCOL = "v4.channel.k8s.io"
_DATA_CHANNEL = b"\x00"
_CHANNEL_COUNT = 2  # the other is for errors

_HANDSHAKE_TIMEOUT_SECONDS = 30
_HEARTBEAT_SECONDS = 30  # keeps load balancers from closing the connection during a cold start
_READ_BUFFER_BYTES = 2**16


def open_port_forward(options: KubeOptions, name: str) -> socket.socket:
    """Return a socket connected to a ready pod of the service `name`. Opens no local port."""
    client_socket, forwarder_socket = socket.socketpair()
    connected: Future[None] = Future()

    async def forward() -> None:
        with forwarder_socket:
            try:
                async with _connect_to_service(options, name) as websocket:
                    connected.set_result(None)
                    await _copy_streams(forwarder_socket, websocket)
            except Exception as error:
                if not connected.done():  # later, the caller sees its connection close
                    connected.set_exception(error)

    threading.Thread(target=asyncio.run, args=[forward()], daemon=True).start()
    try:
        connected.result()
    except BaseException:
        client_socket.close()
        raise
    return client_socket


@contextlib.asynccontextmanager
async def _connect_to_service(
    options: KubeOptions, name: str
) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    async with connect_to_cluster(options) as cluster:
        (service,) = await cluster.find_services(name)
        pod, port = await _select_backend_pod(cluster, service)
        async with await _open_websocket(cluster, pod, port) as websocket:
            yield websocket


async def _select_backend_pod(
    cluster: ClusterConnection, service: KubeObject
) -> tuple[ObjectKey, int]:
    """Return a ready pod that the Service selects (a router or a model pod), and its port."""
    key = get_key(service)
    client_service = await cluster.client.get(SERVICE, key)
    if client_service and (labels := client_service["spec"].get("selector")):
        selector = ",".join(map("=".join, labels.items()))
        target_port = client_service["spec"]["ports"][0]["targetPort"]
        async for pod in cluster.client.list_objects(POD, key.namespace, labelSelector=selector):
            if (
                is_ready(pod)
                and not is_terminating(pod)
                and (port := _resolve_target_port(pod, target_port))
            ):
                return get_key(pod), port
    reason, message = summarize_service(service).reason_and_message
    raise ClusterError(f"{key} has no ready pod ({reason}): {message}")


def _resolve_target_port(pod: KubeObject, target_port: int | str) -> int | None:
    if isinstance(target_port, int):
        return target_port
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", []))
    return next((port["containerPort"] for port in ports if port.get("name") == target_port), None)


async def _open_websocket(
    cluster: ClusterConnection, pod: ObjectKey, port: int
) -> aiohttp.ClientWebSocketResponse:
    api_client = cluster.client.api_client
    _, url, headers, _, _ = await api_client.param_serialize(
        "GET", f"{POD.build_path(*pod)}/portforward", auth_settings=["BearerToken"]
    )
    configuration = api_client.configuration
    session: aiohttp.ClientSession = api_client.rest_client.pool_manager
    try:
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
            websocket = await session.ws_connect(
                url,
                params={"ports": port},
                headers=headers,
                protocols=[_WEBSOCKET_PROTOCOL],
                heartbeat=_HEARTBEAT_SECONDS,
                server_hostname=configuration.tls_server_name,
                proxy=configuration.proxy,
                proxy_headers=configuration.proxy_headers,
            )
            for _ in range(_CHANNEL_COUNT):
                await websocket.receive_bytes()
    except (aiohttp.ClientError, aiohttp.WSMessageTypeError, TimeoutError) as error:
        raise ClusterError(_describe_forward_error(error, pod)) from None
    return websocket


def _describe_forward_error(error: Exception, pod: ObjectKey) -> str:
    cause = str(error) or "no response"
    if isinstance(error, aiohttp.WSServerHandshakeError):
        if error.status == HTTPStatus.FORBIDDEN:
            return (
                f"port forwarding is forbidden in the namespace {pod.namespace}; you need RBAC "
                "permission to get and create pods/portforward"
            )
        cause = f"status {error.status}"
    return f"the API server cannot forward to the pod {pod} ({cause}); check its node"


async def _copy_streams(
    connection: socket.socket, websocket: aiohttp.ClientWebSocketResponse
) -> None:
    """Copy data in both directions until either end closes."""
    reader, writer = await asyncio.open_connection(sock=connection)

    async def copy_to_pod() -> None:
        while data := await reader.read(_READ_BUFFER_BYTES):
            await websocket.send_bytes(_DATA_CHANNEL + data)

    async def copy_from_pod() -> None:
        async for message in websocket:
            if message.type is not aiohttp.WSMsgType.BINARY or not message.data.startswith(
                _DATA_CHANNEL
            ):
                return
            writer.write(message.data.removeprefix(_DATA_CHANNEL))
            await writer.drain()

    copy_tasks = [asyncio.create_task(copy_to_pod()), asyncio.create_task(copy_from_pod())]
    await asyncio.wait(copy_tasks, return_when=asyncio.FIRST_COMPLETED)
    for copy_task in copy_tasks:
        copy_task.cancel()
    await asyncio.gather(*copy_tasks, return_exceptions=True)
    writer.close()
    await writer.wait_closed()
