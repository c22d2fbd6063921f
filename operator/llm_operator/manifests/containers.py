"""Builds the model container and the init container that downloads the model."""

from llm_core.contracts.container import LIVENESS_PATH, READINESS_PATH
from llm_core.contracts.download import PROGRESS_PORT, PROGRESS_PORT_VARIABLE
from llm_core.contracts.router_contract import PORT_NAME
from llm_operator.api.env_expansion import escape_variable_references
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.api.status import PodSizing
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.metadata import MODEL_CONTAINER_NAME, drop_empty_fields
from llm_operator.manifests.resources import build_container_resources
from llm_operator.manifests.runtime_settings import (
    API_KEYS_PATH,
    ResolvedSpec,
    get_public_port,
    get_spec_field_settings,
    to_env_variables,
)
from llm_operator.manifests.store_env import add_store_env
from llm_operator.manifests.volumes import (
    MODEL_VOLUME_NAME,
    build_model_mounts,
    get_subpaths_by_mount,
)

PUBLIC_PORT_NAME = "public"
API_KEYS_VOLUME_NAME = "keys"
API_KEYS_MOUNT = {"name": API_KEYS_VOLUME_NAME, "mountPath": API_KEYS_PATH, "readOnly": True}
DOWNLOAD_CONTAINER_NAME = "download"
DOWNLOAD_COMMAND = ["python", "-m", "llm_operator.download"]
STARTUP_TIMEOUT_SECONDS = 3600  # a 70B model is 140 GB, and NFS may give 50 MB/s
# Lets the endpoint's removal reach every node before the runtime receives SIGTERM.
PRE_STOP_DELAY_SECONDS = 5

_HOME_DIRECTORY = "/home/llm"
_DOWNLOAD_PATH = "/data/source"

SCRATCH_VOLUMES: dict[str, tuple[str, KubeObject]] = {
    "home": (_HOME_DIRECTORY, {}),  # the engines keep their caches under it
    "tmp": ("/tmp", {}),
    "shm": ("/dev/shm", {"medium": "Memory"}),  # the default 64 MiB is too small for NCCL
}
RESTRICTED_CONTAINER_FIELDS = {
    "terminationMessagePolicy": "FallbackToLogsOnError",
    "securityContext": {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    },
}


def build_model_container(
    spec: ResolvedSpec, config: OperatorConfig, sizing: PodSizing, image: str
) -> KubeObject:
    ports = [{"name": PORT_NAME, "containerPort": spec.port}]
    if spec.uses_runtime:
        ports.append({"name": PUBLIC_PORT_NAME, "containerPort": get_public_port(spec)})
    mounts = build_model_mounts(spec.model)
    if spec.has_runtime_auth:
        mounts.append(API_KEYS_MOUNT)
    container = {
        "name": MODEL_CONTAINER_NAME,
        "image": image,
        "command": spec.command,
        "args": spec.args,
        "resources": build_container_resources(spec, config.gpu, sizing),
        "ports": ports,
        **_build_model_probes(spec),
        "lifecycle": {"preStop": {"sleep": {"seconds": PRE_STOP_DELAY_SECONDS}}},
        **_build_common_fields(spec, sizing, mounts),
    }
    return drop_empty_fields(container)


def build_download_container(
    spec: ResolvedSpec, config: OperatorConfig, sizing: PodSizing
) -> KubeObject:
    """Build the download container. It shares the model's env, for HF_ENDPOINT and proxies."""
    hub, store = spec.model.huggingface, spec.model.store
    source = store.url if store else hub.id if hub else None
    assert source
    args = [
        source,
        _DOWNLOAD_PATH,
        *([f"--revision={hub.revision}"] if hub and hub.revision else []),
        *(
            f"--folder={subdirectory}"
            for subdirectory in get_subpaths_by_mount(spec.model).values()
        ),
    ]
    container: KubeObject = {
        "name": DOWNLOAD_CONTAINER_NAME,
        "image": config.operator_image,
        "command": DOWNLOAD_COMMAND,
        "args": list(map(escape_variable_references, args)),
        "resources": get_init_resources(build_container_resources(spec, config.gpu, sizing)),
        **_build_common_fields(
            spec, sizing, [{"name": MODEL_VOLUME_NAME, "mountPath": _DOWNLOAD_PATH}]
        ),
        "ports": [{"name": "progress", "containerPort": PROGRESS_PORT}],
    }
    container["env"].append({"name": PROGRESS_PORT_VARIABLE, "value": str(PROGRESS_PORT)})
    container["env"] = add_store_env(container["env"], spec.model)
    return drop_empty_fields(container)


def get_init_resources(model_resources: KubeObject) -> KubeObject:
    """Return the model container's CPU and memory, for an init container.

    A pod's effective request is the larger of the two containers', so it does not increase.
    """
    resources = {
        section: {
            name: quantity for name, quantity in quantities.items() if name in ("cpu", "memory")
        }
        for section, quantities in model_resources.items()
        if section in ("requests", "limits")
    }
    return drop_empty_fields(resources)


def build_sidecar_resources(
    download: KubeObject, min_requests: dict[str, str], max_limits: dict[str, str]
) -> KubeObject:
    """Return those of `max_limits` that the `download` container has, for a sidecar.

    A quota or the Guaranteed class may need the model's limits on every container. Otherwise the
    requests are `min_requests`.
    """
    limited_names = download.get("resources", {}).get("limits", {})
    limits = {name: value for name, value in max_limits.items() if name in limited_names}
    return drop_empty_fields({"requests": min_requests | limits, "limits": limits})


def _build_common_fields(
    spec: LLMServiceSpec, sizing: PodSizing, mounts: list[KubeObject]
) -> KubeObject:
    scratch_mounts = [
        {"name": name, "mountPath": path} for name, (path, _) in SCRATCH_VOLUMES.items()
    ]
    return {
        "env": _build_env(spec, sizing),
        "envFrom": [source.to_manifest() for source in spec.env_from],
        "volumeMounts": mounts + scratch_mounts,
        **RESTRICTED_CONTAINER_FIELDS,
    }


def _build_env(spec: LLMServiceSpec, sizing: PodSizing) -> list[KubeObject]:
    # torch looks up the user name, and a custom image may have no passwd entry for this UID.
    defaults = {"HOME": _HOME_DIRECTORY, "USER": "llm", **sizing.env}
    managed_env = to_env_variables(get_spec_field_settings(spec))
    user_env = [variable for variable in spec.env if variable.name not in managed_env]
    if spec.has_runtime_auth:
        # Even an empty directory enforces authentication, in case OPENAI_API_KEYS is missing.
        defaults |= to_env_variables({"api_keys_dir": API_KEYS_PATH})

    operator_env: list[KubeObject] = [
        {"name": name, "value": text} for name, text in (defaults | managed_env).items()
    ]
    if (hub := spec.model.huggingface) and hub.token_secret_ref:
        token = {"secretKeyRef": hub.token_secret_ref.to_manifest()}
        operator_env.append({"name": "HF_TOKEN", "valueFrom": token})
    user_names = {variable.name for variable in user_env}
    return [
        *(variable for variable in operator_env if variable["name"] not in user_names),
        *(variable.to_manifest() for variable in user_env),
    ]


def _build_model_probes(spec: LLMServiceSpec) -> KubeObject:
    if spec.uses_runtime:
        readiness, liveness = build_http_handler(READINESS_PATH), build_http_handler(LIVENESS_PATH)
    else:
        readiness = liveness = {"tcpSocket": {"port": PORT_NAME}}
    return build_probes(
        startup=readiness,
        readiness=readiness,
        liveness=liveness,
        startup_seconds=STARTUP_TIMEOUT_SECONDS,
    )


def build_http_handler(path: str) -> KubeObject:
    return {"httpGet": {"path": path, "port": PORT_NAME}}


def build_probes(
    *, startup: KubeObject, readiness: KubeObject, liveness: KubeObject, startup_seconds: int
) -> KubeObject:
    def build_probe(
        handler: KubeObject, *, period_seconds: int, failure_threshold: int
    ) -> KubeObject:
        return {
            **handler,
            "periodSeconds": period_seconds,
            "timeoutSeconds": 5,
            "failureThreshold": failure_threshold,
        }

    return {
        "startupProbe": build_probe(startup, period_seconds=1, failure_threshold=startup_seconds),
        "readinessProbe": build_probe(readiness, period_seconds=2, failure_threshold=3),
        "livenessProbe": build_probe(liveness, period_seconds=10, failure_threshold=6),
    }
