"""Names, labels, annotations and owner references of a service's child objects."""

import hashlib
import json

from llm_operator.api.llmservice import ObjectMeta
from llm_operator.kube.accessors import FIELD_MANAGER, MANIFEST_HASH_ANNOTATION
from llm_operator.kube.kinds import CONFIG_MAP, Kind, KubeObject
from llm_operator.kube.objects import AnyResource

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
SERVICE_LABEL = "llmservice.dev/service"
OWNER_LABEL = "llmservice.dev/owner"
COMPONENT_LABEL = "app.kubernetes.io/component"
VERSION_LABEL = "llmservice.dev/version"  # on the pods of a service that has rollout.canary
CANARY_LABEL = {"llmservice.dev/canary": "true"}  # on the pods of the canary Deployment
MODEL_COMPONENT, ROUTER_COMPONENT = "model", "router"
MODEL_CONTAINER_NAME = "model"
RESTARTED_AT_ANNOTATION = "llmservice.dev/restarted-at"
UPGRADED_AT_ANNOTATION = "llmservice.dev/upgraded-at"

_encode_canonical_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def build_model_labels(service: ObjectMeta) -> dict[str, str]:
    """Return the model pods' selector labels. A Deployment's selector is immutable."""
    return {SERVICE_LABEL: service.name, COMPONENT_LABEL: MODEL_COMPONENT}


def build_router_labels(service: ObjectMeta) -> dict[str, str]:
    return {SERVICE_LABEL: service.name, COMPONENT_LABEL: ROUTER_COMPONENT}


def is_router_object(manifest: AnyResource) -> bool:
    """Return whether `manifest` is a router pod or another object of the router component."""
    return bool(manifest["metadata"].get("labels", {}).get(COMPONENT_LABEL) == ROUTER_COMPONENT)


def get_router_name(service: ObjectMeta) -> str:
    """Return the name of the router's Deployment, RBAC objects, Lease, PDB and NetworkPolicy."""
    return build_child_name(service, ROUTER_COMPONENT)


def get_model_service_name(service: ObjectMeta) -> str:
    """Return the name of the headless Service through which routers discover model pods."""
    return build_child_name(service, "model")


def get_canary_service_name(service: ObjectMeta) -> str:
    """Return the name of the headless Service that has a canary's route and selects its pods.

    The canary Deployment has the same name.
    """
    return build_child_name(service, "canary")


def get_pool_workload_name(pool_name: str) -> str:
    """Return the name of a pool's internal service. An LLMService may have the pool's name."""
    return build_child_name(ObjectMeta(name=pool_name), "pool")


def format_model_selector(service: ObjectMeta) -> str:
    return ",".join(f"{label}={value}" for label, value in build_model_labels(service).items())


def get_last_restart_time(service: ObjectMeta) -> str | None:
    """Return when a restart or an upgrade was last requested."""
    annotations = service.annotations
    return max(
        (
            annotations[name]
            for name in (RESTARTED_AT_ANNOTATION, UPGRADED_AT_ANNOTATION)
            if name in annotations
        ),
        default=None,
    )


def build_child_name(service: ObjectMeta, suffix: str, max_length: int = 63) -> str:
    """Return a child's name, with a hash that prevents collisions.

    Otherwise truncated names could collide, as could `a` + `b-c` and `a-b` + `c`.
    """
    hashed_suffix = f"-{suffix}-{compute_hash([service.name, suffix])[:8]}"
    return service.name[: max_length - len(hashed_suffix)] + hashed_suffix


def build_child(
    kind: Kind,
    service: ObjectMeta,
    spec: KubeObject,
    name: str | None = None,
    annotations: dict[str, str] | None = None,
    labels: dict[str, str] | None = None,
) -> KubeObject:
    """Build an object owned by `service`. `name` defaults to the service's name."""
    metadata = {"name": name or service.name, "labels": labels, "annotations": annotations}
    return _build_owned_object(kind, service, drop_empty_fields(metadata), {"spec": spec})


def build_config_map(service: ObjectMeta, name: str, data: dict[str, str]) -> KubeObject:
    return _build_owned_object(CONFIG_MAP, service, {"name": name}, {"data": data})


def build_router_child(
    kind: Kind, service: ObjectMeta, name: str | None = None, **body: object
) -> KubeObject:
    """Build an object of the router component. `name` defaults to `get_router_name`."""
    metadata = {"name": name or get_router_name(service), "labels": build_router_labels(service)}
    return _build_owned_object(kind, service, metadata, body)


def _build_owned_object(
    kind: Kind, service: ObjectMeta, metadata: KubeObject, body: KubeObject
) -> KubeObject:
    labels = {
        SERVICE_LABEL: service.name,
        MANAGED_BY_LABEL: FIELD_MANAGER,
        **metadata.get("labels", {}),
    }
    metadata = metadata | {"labels": labels}
    if kind.namespaced:
        owner = build_owner_reference(service) | {"controller": True}
        metadata |= {"namespace": service.namespace, "ownerReferences": [owner]}
    else:  # a cluster-scoped object cannot have a namespaced owner
        labels[OWNER_LABEL] = service.uid
    return add_manifest_hash({**kind.type_meta, "metadata": metadata, **body})


def build_owner_reference(service: ObjectMeta) -> KubeObject:
    kind, name = service.owner
    return {**kind.type_meta, "name": name, "uid": service.uid}


def is_owned_by(live: AnyResource, service: ObjectMeta) -> bool:
    metadata = live["metadata"]
    if "namespace" not in metadata:
        return bool(metadata.get("labels", {}).get(OWNER_LABEL) == service.uid)
    return any(owner["uid"] == service.uid for owner in metadata.get("ownerReferences", []))


def compute_hash(data: object) -> str:
    return hashlib.sha256(_encode_canonical_json(data).encode()).hexdigest()[:16]


def add_manifest_hash(manifest: KubeObject) -> KubeObject:
    """Annotate `manifest` with its hash, to identify objects created from an older manifest."""
    metadata = manifest["metadata"]
    annotations = {
        **metadata.get("annotations", {}),
        MANIFEST_HASH_ANNOTATION: compute_hash(manifest),
    }
    return {**manifest, "metadata": {**metadata, "annotations": annotations}}


def get_manifest_hash(manifest: AnyResource) -> str | None:
    return get_annotation(manifest, MANIFEST_HASH_ANNOTATION)


def get_annotation(manifest: AnyResource, name: str) -> str | None:
    annotations: dict[str, str] = manifest["metadata"].get("annotations", {})
    return annotations.get(name)


def drop_empty_fields(fields: KubeObject) -> KubeObject:
    """Remove empty fields. The API server omits them, so they would never match the live object."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
