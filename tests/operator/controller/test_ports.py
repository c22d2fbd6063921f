import pytest

from llm_core.contracts.pool_routes import SERVICE_PORTS
from llm_operator.controller.ports import PortAllocator
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import ObjectKey

POOL = ObjectKey("team", "a10")


def test_port_is_stable_and_skips_other_services_ports():
    port = PortAllocator().allocate_port(POOL, "first", {})
    assert PortAllocator().allocate_port(POOL, "first", {}) == port
    assert PortAllocator().allocate_port(POOL, "first", {port: "other"}) != port


def test_deleted_services_port_is_reused_only_if_no_other_is_free():
    allocator, port = PortAllocator(), PortAllocator().allocate_port(POOL, "new", {})
    allocator.record_port(POOL, "deleted", port)
    assert allocator.allocate_port(POOL, "new", {}) != port

    live_owners = {other: "live" for other in SERVICE_PORTS if other != port}
    assert allocator.allocate_port(POOL, "new", live_owners) == port
    with pytest.raises(SpecError, match="use another pool"):
        allocator.allocate_port(POOL, "last", live_owners | {port: "new"})
