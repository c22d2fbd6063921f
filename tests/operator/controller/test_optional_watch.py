"""The probe for a kind that the API server may not serve to the operator."""

import pytest

from llm_operator.controller.cache import ObjectCache
from llm_operator.controller.optional_watch import OptionalKindWatch
from llm_operator.errors import ApiError
from llm_operator.kube.kinds import HTTP_ROUTE


class FakeClient:
    def __init__(self, status):
        self.status = status

    async def list_pages(self, kind, namespace, **query):
        if self.status != 200:
            raise ApiError(self.status, "cannot list httproutes")
        yield {"items": [], "metadata": {"resourceVersion": "1"}}


def create_watch(client):
    return OptionalKindWatch(client, ObjectCache(lambda *_: None), HTTP_ROUTE, [])


@pytest.mark.parametrize("status", [403, 404])
async def test_missing_permission_or_crd_is_no_error(status):
    client = FakeClient(status)
    watch = create_watch(client)
    assert not await watch.check_installed()
    client.status = 200
    await watch.probe()
    assert await watch.check_installed()


async def test_server_error_is_raised_since_routes_may_exist():
    with pytest.raises(ApiError, match="cannot list httproutes"):
        await create_watch(FakeClient(503)).probe()
