"""Allocates each pooled service's port on its pool's routers."""

import zlib
from collections import defaultdict
from collections.abc import Mapping

from llm_core.contracts.pool_routes import SERVICE_PORTS
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import ObjectKey


class PortAllocator:
    """A port identifies a service, so it must not pass to another while clients may still use it.

    The allocator therefore remembers the ports of deleted services until a pool has no other. It
    starts probing at a hash of the UID, which makes reuse unlikely after an operator restart too.
    """

    def __init__(self) -> None:
        self._owners_by_pool = defaultdict[ObjectKey, dict[int, str]](dict)

    def record_port(self, pool_key: ObjectKey, uid: str, port: int) -> None:
        self._owners_by_pool[pool_key][port] = uid

    def allocate_port(self, pool_key: ObjectKey, uid: str, live_owners: Mapping[int, str]) -> int:
        """Return a port for the service `uid`. `live_owners` has the UID of each port in use."""
        owners = self._owners_by_pool[pool_key]
        owners.update(live_owners)
        start = zlib.crc32(uid.encode()) % len(SERVICE_PORTS)
        ports: list[int] = [*SERVICE_PORTS[start:], *SERVICE_PORTS[:start]]
        for taken_ports in (owners, live_owners):
            for port in ports:
                if taken_ports.get(port, uid) == uid:
                    owners[port] = uid
                    return port
        raise SpecError(f"spec.pool: the pool has {len(SERVICE_PORTS)} services; use another pool")
