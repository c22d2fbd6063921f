"""What the soak test deploys, and the requests that it sends."""

import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from e2e.clients import build_chat_request
from e2e.pods.http_client import ClientRequest
from e2e.pools import build_small_pool, create_model_storage
from e2e.soak.faults import REPLICAS
from llm_operator.manifests.network import build_service_url
from tests.support.kubectl import Kubectl
from tests.support.llmservices import build_pooled_service, build_small_service, wait_for_reason
from tests.support.paths import REPOSITORY_ROOT

API_KEY = "soak-secret"

_NAME = "soak"
_POOLED_SERVICE_COUNT = 25
_POOL_REQUEST_COUNT = 400  # sent round-robin
# The KV cache is sized from the memory limit, and becomes resident as it is used. A small one fills
# early, so any later growth is a leak.
_RESOURCES = {"requests": {"cpu": "100m"}, "limits": {"memory": "3Gi"}}


class SoakWorkload(NamedTuple):
    fault_target: str
    """The service, or pool/NAME, whose pods get the faults."""
    default_service: str
    """The service for the requests that have no URL."""
    requests: list[ClientRequest]


@contextmanager
def deploy_service(kubectl: Kubectl) -> Iterator[SoakWorkload]:
    kubectl.apply_secret("keys", {_NAME: API_KEY})
    spec = {"replicas": REPLICAS, "apiKeys": {"secretName": "keys"}, "resources": _RESOURCES}
    kubectl.apply(build_small_service(_NAME, **spec))
    yield SoakWorkload(_NAME, _NAME, list(_build_request_mix()))


@contextmanager
def deploy_pool(kubectl: Kubectl) -> Iterator[SoakWorkload]:
    """Deploy a pool of small models, whose popularity follows Zipf's law."""
    names = [f"model-{rank}" for rank in range(1, _POOLED_SERVICE_COUNT + 1)]
    keys = {"secretName": f"{_NAME}-keys"}
    with create_model_storage(kubectl.namespace, names) as storage:
        kubectl.apply_secret(keys["secretName"], {f"{name}.{_NAME}": API_KEY for name in names})
        kubectl.apply(build_small_pool(_NAME, storage, replicas=REPLICAS))
        for name in names:
            kubectl.apply(build_pooled_service(name, _NAME, name, apiKeys=keys, preflight=False))
        for name in names:
            wait_for_reason(kubectl, name, "Serving")
        weights = [1 / rank for rank in range(1, len(names) + 1)]
        targets = random.Random(0).choices(names, weights, k=_POOL_REQUEST_COUNT)
        requests = [
            replace(request, url=build_service_url(name, kubectl.namespace))
            for name, request in zip(targets, itertools.cycle(_build_request_mix()))
        ]
        yield SoakWorkload(f"pool/{_NAME}", names[0], requests)


def _build_request_mix() -> Iterator[ClientRequest]:
    """Yield short and long, greedy and sampled, streaming, non-streaming and aborted requests."""
    prompts = (REPOSITORY_ROOT / "benchmarks/questions.txt").read_text().splitlines()
    for prompt in prompts[::4]:
        yield build_chat_request(prompt, max_tokens=16)
        yield build_chat_request(f"Explain: {prompt}", max_tokens=96)
        yield build_chat_request(prompt, max_tokens=32, temperature=0.8)
        yield build_chat_request(" ".join([*prompts[:12], prompt]))
        yield build_chat_request(prompt, max_tokens=16, stream=False)
        yield replace(build_chat_request(prompt, max_tokens=96), disconnect_after=4)
