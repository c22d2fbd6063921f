"""Lists one kind into the cache."""

from llm_operator.controller.cache import ObjectCache
from llm_operator.kube.client import KubeClient
from llm_operator.kube.kinds import CUSTOM_KINDS, Kind, ObjectKey, get_key
from llm_operator.manifests.metadata import SERVICE_LABEL


async def relist_objects(client: KubeClient, cache: ObjectCache, kind: Kind, namespace: str) -> str:
    """Replace the cached objects of `kind` in `namespace`. Return the list's resourceVersion."""
    query = {} if kind in CUSTOM_KINDS else {"labelSelector": SERVICE_LABEL}
    listed_keys: set[ObjectKey] = set()
    async for page in client.list_pages(kind, namespace, **query):
        for live in page["items"]:
            cache.put(kind, live)
            listed_keys.add(get_key(live))
    resource_version: str = page["metadata"]["resourceVersion"]
    cache.remove_unlisted(kind, namespace, listed_keys, int(resource_version))
    return resource_version
