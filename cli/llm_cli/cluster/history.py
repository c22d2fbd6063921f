"""Reads the revision history of a service or pool, and compares its revisions."""

import json
from dataclasses import dataclass

from llm_cli.cluster.connection import (
    ClusterConnection,
    KubeOptions,
    connect_to_cluster,
    parse_resource_name,
)
from llm_core.errors import LLMServiceError
from llm_operator.api.status import LLMServiceStatus, RevisionRecord
from llm_operator.kube.kinds import Kind, KubeObject, get_key
from llm_operator.rollout.history import MAX_RECORDED_SPEC_LENGTH, select_versioned_fields


class RevisionError(LLMServiceError):
    """A revision does not exist, or cannot be restored."""


@dataclass(frozen=True)
class History:
    kind: Kind
    resource: KubeObject
    status: LLMServiceStatus

    @property
    def records(self) -> list[RevisionRecord]:
        """The records, oldest first."""
        return self.status.history or []

    @property
    def ready_record(self) -> RevisionRecord | None:
        """The record of the last version that was ready, unless it never reached every replica."""
        rollout = self.status.rollout
        latest = self.records[-1] if self.records else None
        return latest if latest and rollout and latest.version == rollout.ready_version else None

    @property
    def is_spec_recorded(self) -> bool:
        """Whether the latest record describes the spec, so that no later change is pending."""
        record, rollout, spec = self.ready_record, self.status.rollout, self.resource["spec"]
        if not (record and rollout and rollout.version == record.version):
            return False
        if record.spec is None:
            return self.status.observed_generation == int(self.resource["metadata"]["generation"])
        has_same_fields = parse_spec(record) == select_versioned_fields(spec)
        return has_same_fields and record.restarted_at == spec.get("restartedAt")

    def get_record(self, revision: int) -> RevisionRecord:
        for record in self.records:
            if record.revision == revision:
                return record
        available = ", ".join(str(record.revision) for record in self.records) or "none"
        raise RevisionError(
            f"{get_key(self.resource)} has no revision {revision}; its history has {available}"
        )


async def fetch_history(options: KubeOptions, argument: str) -> History:
    async with connect_to_cluster(options) as cluster:
        return await read_history(cluster, argument)


async def read_history(cluster: ClusterConnection, argument: str) -> History:
    kind, name = parse_resource_name(argument)
    (resource,) = await cluster.find_resources(kind, name)
    return History(kind, resource, LLMServiceStatus.model_validate(resource.get("status", {})))


def parse_spec(record: RevisionRecord) -> KubeObject:
    if record.spec is None:
        raise RevisionError(
            f"the spec of revision {record.revision} was not recorded, since it is longer than "
            f"{MAX_RECORDED_SPEC_LENGTH:,} characters; apply its manifest instead"
        )
    spec: KubeObject = json.loads(record.spec)
    return spec


def list_changes(previous: RevisionRecord, current: RevisionRecord) -> list[str]:
    """Name what differs between two revisions. Values are omitted, since they may be secrets."""
    if previous.spec is None or current.spec is None:
        return ["not recorded"]
    changes = list_changed_fields(parse_spec(previous), parse_spec(current))
    if previous.image != current.image and "image" not in changes:
        changes.append("image")
    is_same_model = not any(name.startswith("model.") for name in changes)
    if is_same_model and has_other_files(previous, current):
        changes.append("model files")
    return changes


def has_other_files(first: RevisionRecord, second: RevisionRecord) -> bool:
    """Return whether both records identify their files, and these differ."""
    pairs = ((first.commit, second.commit), (first.fingerprint, second.fingerprint))
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def list_changed_fields(old_spec: KubeObject, new_spec: KubeObject) -> list[str]:
    old_fields, new_fields = _flatten_spec(old_spec), _flatten_spec(new_spec)
    names = old_fields.keys() | new_fields.keys()
    return sorted(name for name in names if old_fields.get(name) != new_fields.get(name))


def _flatten_spec(spec: KubeObject) -> KubeObject:
    """Give each field of `model` and each variable a name of its own."""
    return {
        **{name: value for name, value in spec.items() if name not in ("model", "env")},
        **{f"model.{name}": value for name, value in spec.get("model", {}).items()},
        **{f"env.{item['name']}": item for item in spec.get("env", [])},
    }
