"""Resolves image aliases, and pins the image across operator upgrades."""

import re

from llm_core.settings.table import EngineName
from llm_operator.api.llmservice import LLMService
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.config import OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.metadata import UPGRADED_AT_ANNOTATION, compute_hash, get_annotation

_IMAGE_CHOICE_ANNOTATION = "llmservice.dev/image-choice"
_STOCK_ENGINES: dict[str, EngineName] = {"angel-vllm": "vllm", "angel-deepspeed": "deepspeed"}


def get_stock_engine(spec: LLMServiceSpec) -> EngineName | None:
    """Return the engine if `spec.image` is the project's own, in any registry and with any tag.

    An image of any other name, such as angel-vllm-cu126, may be built on another CUDA.
    """
    name = re.split("[:@]", spec.image.rpartition("/")[2])[0]
    return _STOCK_ENGINES.get(name)


def resolve_image(spec: LLMServiceSpec, config: OperatorConfig) -> str:
    """Return the image reference that `spec.image` currently resolves to."""
    if images := config.images.get(spec.image):
        return images.gpu if spec.gpu else images.cpu
    if not any(separator in spec.image for separator in "/:"):
        raise SpecError(
            f"spec.image: {spec.image} is not an image of this installation; use "
            f"{', '.join(config.images)} or a full reference such as registry.example/name:tag"
        )
    return spec.image


def get_pinned_image(
    service: LLMService, config: OperatorConfig, previous_template: PodTemplate | None
) -> str:
    """Return `previous_template`'s image, unless the user changed it or requested an upgrade."""
    if (
        previous_template
        and get_annotation(previous_template, _IMAGE_CHOICE_ANNOTATION)
        == build_image_annotations(service)[_IMAGE_CHOICE_ANNOTATION]
    ):
        return get_image(previous_template)
    return resolve_image(service.spec, config)


def build_image_annotations(service: LLMService) -> dict[str, str]:
    spec, upgraded_at = service.spec, service.metadata.annotations.get(UPGRADED_AT_ANNOTATION)
    return {_IMAGE_CHOICE_ANNOTATION: compute_hash([spec.image, spec.gpu is not None, upgraded_at])}


def get_image(template: PodTemplate) -> str:
    return str(template["spec"]["containers"][0]["image"])


def is_current_image(image: str, config: OperatorConfig) -> bool:
    return any(image in (pair.cpu, pair.gpu) for pair in config.images.values())
