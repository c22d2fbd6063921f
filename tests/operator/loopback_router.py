"""Runs `llmservice`, connecting to 127.0.0.N:$POD_PORT for a pod whose address is 192.0.2.N.

A real API server rejects loopback addresses in an EndpointSlice.
"""

import os

from yarl import URL

from llm_cli.main import main
from llm_gateway.upstream.replica import Replica


def build_loopback_url(replica, path):
    host_number = int(replica.host.removeprefix("192.0.2."))
    return URL(f"http://127.0.0.{host_number}:{os.environ['POD_PORT']}{path}")


if __name__ == "__main__":
    Replica.build_url = build_loopback_url
    main()
