"""`load URL KEY CLIENTS REQUEST...` sends the requests round-robin until stdin closes.

It prints each response as JSON. Every other client keeps its connection alive.
"""

import itertools
import json
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict

import requests

from e2e.pods.http_client import ClientRequest, send_request, wait_for_route

_PAUSE_SECONDS = 0.5


def send_requests_until_stopped(
    url: str,
    api_key: str,
    request_cycle: Iterator[ClientRequest],
    stop: threading.Event,
    *,
    keep_alive: bool,
) -> None:
    with requests.Session() as session:
        while not stop.wait(_PAUSE_SECONDS):
            response = send_request(session, url, api_key, next(request_cycle))
            sys.stdout.write(json.dumps(asdict(response)) + "\n")  # one write, unlike print
            if not keep_alive:
                session.close()


def main(url: str, api_key: str, client_count: str, *request_specs: str) -> None:
    wait_for_route(url)
    request_cycle = itertools.cycle(
        [ClientRequest(**json.loads(request)) for request in request_specs]
    )
    stop = threading.Event()
    for index in range(int(client_count)):
        options = {"keep_alive": index % 2 == 0}
        threading.Thread(
            target=send_requests_until_stopped,
            args=(url, api_key, request_cycle, stop),
            kwargs=options,
        ).start()
    sys.stdin.read()
    stop.set()


if __name__ == "__main__":
    main(*sys.argv[1:])
