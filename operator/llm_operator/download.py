"""The init container that downloads a model, and reports its progress to the operator."""

import argparse
import logging
import os
import signal
import socket
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

import msgspec

from llm_core.contracts.download import (
    CACHE_DIRECTORY_VARIABLE,
    CACHE_MIN_AVAILABLE_VARIABLE,
    CACHE_SIZE_VARIABLE,
    PROGRESS_PORT_VARIABLE,
    DownloadProgress,
)
from llm_core.errors import LLMServiceError
from llm_core.logs import configure_logging
from llm_core.model_files.stores.urls import open_store, to_store_url
from llm_core.model_files.transfer.downloader import ModelDownload
from llm_core.model_files.transfer.node_cache import NodeCache
from llm_core.units import GIB

logger = logging.getLogger(__name__)

_CLIENT_TIMEOUT_SECONDS = 2


class ProgressServer(TCPServer):
    """Not an HTTPServer, which looks up its own name and can block on DNS."""

    address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    allow_reuse_address = True

    def __init__(self, download: ModelDownload, port: int) -> None:
        super().__init__(("", port), _ProgressHandler)
        self.download = download


class _ProgressHandler(BaseHTTPRequestHandler):
    server: ProgressServer
    timeout = _CLIENT_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        download = self.server.download
        progress = DownloadProgress(download.count_downloaded_bytes(), download.total_bytes)
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(progress))

    def log_message(self, *_: object) -> None:
        pass


def _start_progress_server(download: ModelDownload, port: int) -> None:
    try:
        server = ProgressServer(download, port)
    except OSError as error:  # a sidecar may use the port, or with hostNetwork another pod
        logger.warning("not reporting progress on port %d: %s", port, error)
    else:
        threading.Thread(target=server.serve_forever, daemon=True).start()


def download_directories(options: argparse.Namespace) -> None:
    url = to_store_url(options.source)
    # The runtime decides whether to trust remote code, so code is always included.
    download = ModelDownload(open_store(url), url, options.folder, revision=options.revision)
    if port := os.environ.get(PROGRESS_PORT_VARIABLE):
        _start_progress_server(download, int(port))
    if pod_directory := os.environ.get(CACHE_DIRECTORY_VARIABLE):
        os.umask(0o007)  # pods of different users share the cache through their fsGroup
        cache = NodeCache(
            Path(pod_directory),
            int(os.environ[CACHE_SIZE_VARIABLE]) * GIB,
            int(os.environ[CACHE_MIN_AVAILABLE_VARIABLE]),
        )
        download.link_from_cache(cache, options.target)
    else:
        download.save_to_directory(options.target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a repository on the Hugging Face Hub, or a store's URL")
    parser.add_argument("target", type=Path)
    parser.add_argument("--revision")
    parser.add_argument("--folder", action="append", required=True)
    configure_logging()
    # PID 1 has no default handler. The next pod resumes from the journals.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        download_directories(parser.parse_args())
    except LLMServiceError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
