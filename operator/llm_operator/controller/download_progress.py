"""Asks the pods that are downloading their model for their progress.

They have no credentials with which to write it to the API server.
"""

import asyncio
import time
from collections.abc import Sequence

import aiohttp
import msgspec

from llm_core.contracts.download import PROGRESS_PORT, DownloadProgress
from llm_operator.api.status import PodDownload
from llm_operator.kube.accessors import get_name, is_terminating
from llm_operator.kube.objects import Pod
from llm_operator.manifests.containers import DOWNLOAD_CONTAINER_NAME

# A status update triggers a reconcile, which must not find other values at once.
POLL_INTERVAL_SECONDS = 5
_TIMEOUT = aiohttp.ClientTimeout(total=1)
_MAX_POD_COUNT = 16
_MAX_RESPONSE_BYTES = 1024


class DownloadProgressReader:
    def __init__(self, port: int = PROGRESS_PORT) -> None:
        self._port = port
        self._results: dict[str, tuple[float, PodDownload]] = {}  # with its expiry time, by pod UID

    async def fetch_downloads(self, pods: Sequence[Pod]) -> list[PodDownload]:
        now = time.monotonic()
        self._results = {uid: entry for uid, entry in self._results.items() if entry[0] > now}
        downloading_pods = list(filter(_is_downloading, pods))[:_MAX_POD_COUNT]
        return list(await asyncio.gather(*map(self._fetch_download, downloading_pods)))

    async def _fetch_download(self, pod: Pod) -> PodDownload:
        uid = pod["metadata"]["uid"]
        if entry := self._results.get(uid):
            return entry[1]
        download = PodDownload(pod=get_name(pod))
        if progress := await self._request_progress(pod["status"]["podIPs"][0]["ip"]):
            download = download.model_copy(update=msgspec.structs.asdict(progress))
        self._results[uid] = (time.monotonic() + POLL_INTERVAL_SECONDS, download)
        return download

    async def _request_progress(self, address: str) -> DownloadProgress | None:
        """Return None if the pod has not listed its files yet, or is unreachable."""
        host = f"[{address}]" if ":" in address else address
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT) as session,
                session.get(f"http://{host}:{self._port}/", allow_redirects=False) as response,
            ):
                body = await response.content.read(_MAX_RESPONSE_BYTES)
            return msgspec.json.decode(body, type=DownloadProgress)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None


def _is_downloading(pod: Pod) -> bool:
    status = pod.get("status", {})
    is_running = any(
        container["name"] == DOWNLOAD_CONTAINER_NAME and "running" in container.get("state", {})
        for container in status.get("initContainerStatuses", [])
    )
    return is_running and bool(status.get("podIPs")) and not is_terminating(pod)
