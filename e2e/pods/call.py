"""`call URL KEY REQUEST` prints the response as JSON: at its first delta, and at its end."""

import json
import sys
from dataclasses import asdict

import requests

from e2e.pods.http_client import ClientRequest, RecordedResponse, send_request, wait_for_route


def print_response(response: RecordedResponse) -> None:
    print(json.dumps(asdict(response)), flush=True)


def print_first_delta(response: RecordedResponse) -> None:
    if len(response.deltas) == 1:
        print_response(response)


def main(url: str, api_key: str, request_json: str) -> None:
    request = ClientRequest(**json.loads(request_json))
    wait_for_route(url)
    with requests.Session() as session:
        print_response(send_request(session, url, api_key, request, print_first_delta))


if __name__ == "__main__":
    main(*sys.argv[1:])
