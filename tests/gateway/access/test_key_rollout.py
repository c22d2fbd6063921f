"""A router in front of pods of two versions, each with the keys of its own Secret."""

import asyncio

from llm_core.http.api_keys import ApiKeyStore
from tests.support.gateway import (
    respond_as_replica,
    respond_with_error,
    run_gateway_with_backends,
    wait_until,
)

REQUEST_COUNT = 20


def create_authenticating_handler(*keys):
    store = ApiKeyStore(keys)

    async def respond(request, body):
        is_valid = store.find_owner(request.headers["Authorization"].encode())
        return await (respond_as_replica if is_valid else respond_with_error(401))(request, body)

    return respond


async def test_key_in_both_secrets_is_never_rejected():
    flags = "--api-keys=common,old", "--forward-keys"
    async with run_gateway_with_backends(2, *flags) as (router, old_pod, new_pod):
        old_pod.handler = create_authenticating_handler("common", "old")
        new_pod.handler = create_authenticating_handler("common", "new")

        async def send_requests(key):
            requests = (router.get_chat_status(str(n), key=key) for n in range(REQUEST_COUNT))
            return set(await asyncio.gather(*requests))

        async def is_old_key_rejected():
            return 401 in await send_requests("old")

        await wait_until(is_old_key_rejected)
        # The new pod's 401 to the old key must not eject it, or fail the common key's requests.
        assert await send_requests("common") == {200}
        assert await router.get_metric("replicas_ready") == 2
