"""Reads the status and the events of the tests' LLMService."""

import json

from tests.operator.manifest_builders import SERVICE_NAME
from tests.support.shell import wait_for

LONG_AGO = "2020-01-01T00:00:00Z"


def get_status(kubectl):
    return kubectl.get("llm", SERVICE_NAME).get("status", {})


def get_conditions(kubectl):
    """Return each condition's status by type. Empty until the operator's first status write."""
    conditions = get_status(kubectl).get("conditions", [])
    return {condition["type"]: condition["status"] for condition in conditions}


def list_event_reasons(kubectl):
    events = kubectl.list_objects("events", "--field-selector=involvedObject.kind=LLMService")
    return sorted(event["reason"] for event in events)


def wait_for_reconcile(kubectl):
    """Wait until one reconcile has run from start to end. Causes exactly two status writes.

    Reconciles of one service do not overlap, so the second write means that the first has ended.
    """
    for _ in range(2):
        kubectl.patch(
            "llm", SERVICE_NAME, {"status": {"selector": "stale"}}, "--subresource=status"
        )
        wait_for("a reconcile", lambda: get_status(kubectl)["selector"] != "stale")


def backdate_status(kubectl, path, timestamp=LONG_AGO, *, until):
    """Set the status field at `path` to `timestamp`, until `until(status)` shows its effect.

    The field may not exist yet, and a reconcile in progress may overwrite it with its old value.
    """

    def patch_unless_effective():
        service = kubectl.get("llm", SERVICE_NAME)
        if until(service["status"]):
            return True
        resource_version = service["metadata"]["resourceVersion"]
        operations = [
            {"op": "test", "path": "/metadata/resourceVersion", "value": resource_version},
            {"op": "replace", "path": f"/status/{path}", "value": timestamp},
        ]
        flags = "--subresource=status", "--type=json", f"--patch={json.dumps(operations)}"
        kubectl("patch", "llm", SERVICE_NAME, *flags)
        return False

    wait_for(f"the effect of status/{path}={timestamp}", patch_unless_effective)
