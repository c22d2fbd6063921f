"""The operator's configuration file, which the Helm chart renders from its values."""

from importlib.metadata import version
from pathlib import Path
from typing import Literal

import yaml
from pydantic import Field, ValidationError

from llm_core.errors import SettingError
from llm_operator.api.schema import ApiModel, format_validation_error
from llm_operator.kube.kinds import KubeObject

_VERSION = version("llmservice")


class EngineImages(ApiModel):
    gpu: str
    cpu: str


class GpuConfig(ApiModel):
    resource_name: str = "nvidia.com/gpu"
    product_label: str = "nvidia.com/gpu.product"
    runtime_class_name: str = ""
    tolerations: list[KubeObject] = Field(
        [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    )
    types: dict[str, list[str]] = Field({})
    serverless: bool = True
    serverless_cuda_major: int = Field(0, ge=0)


class NodeCacheConfig(ApiModel):
    enabled: bool = True
    path: str = Field("/var/lib/llmservice/cache", pattern="^(/[-A-Za-z0-9_][-A-Za-z0-9_.]*)+$")
    size_gib: int = Field(200, ge=1)
    min_available_percent: int = Field(20, ge=0, le=99)


class StorageConfig(ApiModel):
    node_cache: NodeCacheConfig = NodeCacheConfig()
    allowed_hosts: list[str] = Field([])
    lite_mounter: Literal["lite", "goosefs-lite"] = "lite"


class RouterPodConfig(ApiModel):
    resources: KubeObject = Field(
        {"requests": {"cpu": "50m", "memory": "96Mi"}, "limits": {"memory": "768Mi"}}
    )
    node_selector: dict[str, str] = Field({})
    tolerations: list[KubeObject] = Field([])


def _get_local_image_name(name: str) -> str:
    """Return the image name that `make images` builds: the default without the chart."""
    return f"localhost/llmservice/{name}:{_VERSION}"


class OperatorConfig(ApiModel):
    """Installation-wide settings. The chart's values.yaml documents each field."""

    operator_image: str = _get_local_image_name("operator")
    images: dict[str, EngineImages] = Field(
        {
            name: EngineImages(
                gpu=_get_local_image_name(name), cpu=_get_local_image_name(f"{name}-cpu")
            )
            for name in ("angel-vllm", "angel-deepspeed")
        }
    )
    image_pull_secrets: list[str] = Field([])
    namespaces: list[str] = Field([])
    gpu: GpuConfig = GpuConfig()
    storage: StorageConfig = StorageConfig()
    router: RouterPodConfig = RouterPodConfig()
    metrics_token_sha256: str | None = None  # of monitoring.token


def load_config(path: Path | None) -> OperatorConfig:
    if path is None:
        return OperatorConfig()
    try:
        return OperatorConfig.model_validate(yaml.safe_load(path.read_bytes()) or {})
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise SettingError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    except ValidationError as error:
        raise SettingError(f"{path}: {format_validation_error(error)}") from error
