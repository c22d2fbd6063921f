"""The table of GPU types, their cards and their aliases."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple


class GpuCard(NamedTuple):
    product: str  # the label that NVIDIA's GPU Feature Discovery gives its nodes
    memory_mib: int  # as nvidia-smi reports it
    capability: int | None = None  # NVIDIA's compute capability, times ten


class ServerlessGpu(NamedTuple):
    """A GPU type as Tencent Kubernetes Engine's serverless nodes offer it."""

    name: str
    cuda_major: int  # the newest that the driver supports; docs/guides/gpus.md has the source


class GpuType(NamedTuple):
    name: str
    cards: tuple[GpuCard, ...]
    serverless: ServerlessGpu | None = None

    @property
    def products(self) -> list[str]:
        return list(dict.fromkeys(card.product for card in self.cards))

    @property
    def smallest_card(self) -> GpuCard:
        return min(self.cards, key=lambda card: card.memory_mib)

    @property
    def largest_card(self) -> GpuCard:
        return max(self.cards, key=lambda card: card.memory_mib)


def _build_cards(memory_mib: int, capability: int, *products: str) -> tuple[GpuCard, ...]:
    return tuple(GpuCard(product, memory_mib, capability) for product in products)


_A10 = GpuType("A10", _build_cards(23_028, 86, "NVIDIA-A10"), ServerlessGpu("A10*PNV4", 11))
_L20 = GpuType("L20", _build_cards(46_068, 89, "NVIDIA-L20"), ServerlessGpu("L20", 12))
_A100_40GB = _build_cards(40_960, 80, "NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB")
_A100_80GB = _build_cards(81_920, 80, "NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe")
_H20_141GB = _build_cards(143_771, 90, "NVIDIA-H20", "NVIDIA-H20-3e")

# Recommendations choose among these.
RECOMMENDED_GPU_TYPES = (
    GpuType("T4", _build_cards(15_360, 75, "Tesla-T4"), ServerlessGpu("T4", 11)),
    GpuType("V100", _build_cards(32_768, 70, "Tesla-V100-SXM2-32GB"), ServerlessGpu("V100", 11)),
    _A10,
    GpuType("L4", _build_cards(23_034, 89, "NVIDIA-L4")),
    _L20,
    GpuType("L40S", _build_cards(46_068, 89, "NVIDIA-L40S")),
    GpuType("A100", _A100_40GB + _A100_80GB),
    GpuType("A100-40GB", _A100_40GB),
    GpuType("A100-80GB", _A100_80GB),
    GpuType("A800", _build_cards(81_920, 80, "NVIDIA-A800-SXM4-80GB", "NVIDIA-A800-80GB-PCIe")),
    GpuType("H100", _build_cards(81_559, 90, "NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe")),
    GpuType("H800", _build_cards(81_559, 90, "NVIDIA-H800")),
    GpuType("H20", _build_cards(97_871, 90, "NVIDIA-H20") + _H20_141GB),
    GpuType("H200", _build_cards(143_771, 90, "NVIDIA-H200")),
    # Tencent Cloud names its instance families, not their cards.
    _A10._replace(name="PNV4"),
    _L20._replace(name="PNV5b"),
)
GPU_TYPES = (
    *RECOMMENDED_GPU_TYPES,
    GpuType("V100-16GB", _build_cards(16_384, 70, "Tesla-V100-SXM2-16GB", "Tesla-V100-PCIE-16GB")),
    GpuType("A10G", _build_cards(23_028, 86, "NVIDIA-A10G")),
    GpuType("A30", _build_cards(24_576, 80, "NVIDIA-A30")),
    GpuType("A40", _build_cards(46_068, 86, "NVIDIA-A40")),
    GpuType("L40", _build_cards(46_068, 89, "NVIDIA-L40")),
    GpuType("H100-NVL", _build_cards(95_830, 90, "NVIDIA-H100-NVL")),
    GpuType("H200-NVL", _build_cards(143_771, 90, "NVIDIA-H200-NVL")),
    GpuType("B200", _build_cards(183_359, 100, "NVIDIA-B200")),
    GpuType("B300", _build_cards(275_040, 103, "NVIDIA-B300-SXM6-AC")),
    GpuType("RTX-3090", _build_cards(24_576, 86, "NVIDIA-GeForce-RTX-3090")),
    GpuType("RTX-4090", _build_cards(24_564, 89, "NVIDIA-GeForce-RTX-4090")),
    GpuType("RTX-5090", _build_cards(32_607, 120, "NVIDIA-GeForce-RTX-5090")),
    GpuType("RTX-A6000", _build_cards(49_140, 86, "NVIDIA-RTX-A6000")),
    GpuType("RTX-6000-Ada", _build_cards(49_140, 89, "NVIDIA-RTX-6000-Ada-Generation")),
    GpuType(
        "RTX-PRO-6000", _build_cards(97_887, 120, "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition")
    ),
)
# What an alias may add to a type's name: the memory as it is marketed, and the form factor.
_ALIAS_SUFFIXES = {
    "T4": ("16GB",),
    "V100": ("32GB",),
    "A800": ("80GB",),
    "H100": ("80GB",),
    "H800": ("80GB",),
    "H100-NVL": ("94GB",),
    "H200": ("141GB", "SXM", "SXM5"),
    "B200": ("180GB",),
    "RTX-5090": ("32GB",),
    "RTX-PRO-6000": ("96GB",),
    **dict.fromkeys(("A10", "A10G", "A30", "L4", "RTX-3090", "RTX-4090"), ("24GB",)),
    **dict.fromkeys(("A40", "L20", "L40", "L40S", "RTX-A6000", "RTX-6000-Ada"), ("48GB",)),
}
_PRODUCT_ALIASES = {
    "NVIDIA-H100-80GB-HBM3": ("H100-SXM", "H100-SXM5", "H100-SXM-80GB", "H100-SXM5-80GB"),
    "NVIDIA-H100-PCIe": ("H100-PCIe-80GB",),
    "NVIDIA-A100-SXM4-40GB": ("A100-SXM-40GB",),
    "NVIDIA-A100-SXM4-80GB": ("A100-SXM-80GB",),
    "NVIDIA-A100-80GB-PCIe": ("A100-PCIe-80GB",),
}

# The data-center GPUs before Turing, by product label. Only V100s are sized as types.
PRE_TURING_PRODUCTS = {
    **dict.fromkeys(("Tesla-V100-SXM2-16GB", "Tesla-V100-SXM2-32GB", "Tesla-V100-SXM3-32GB"), 70),
    **dict.fromkeys(("Tesla-V100-PCIE-16GB", "Tesla-V100-PCIE-32GB", "Tesla-V100S-PCIE-32GB"), 70),
    **dict.fromkeys(("Tesla-P100-PCIE-12GB", "Tesla-P100-PCIE-16GB", "Tesla-P100-SXM2-16GB"), 60),
    **dict.fromkeys(("Tesla-P4", "Tesla-P40"), 61),
}
_CAPABILITIES = {
    **{product.split("-")[1]: capability for product, capability in PRE_TURING_PRODUCTS.items()},
    **{gpu.name.upper(): gpu.smallest_card.capability for gpu in GPU_TYPES},
}


def find_capability(name: str) -> int | None:
    """Return the compute capability of the GPU model within `name`, such as Tesla-T4-SHARED."""
    if gpu := find_gpu_type(name):
        return gpu.smallest_card.capability
    words = re.findall("[A-Z0-9]+", name.upper())
    return next(filter(None, map(_CAPABILITIES.get, words)), None)


def _normalize_name(name: str) -> str:
    """Drop letter case, separators and brand names, and write G, Gi and GiB as GB."""
    unbranded = re.sub("NVIDIA|TESLA|GEFORCE|RTX|[^A-Z0-9]", "", name.upper())
    return re.sub(r"(?<=\d)G(IB|I|B)?", "GB", unbranded)


def _select_product(gpu: GpuType, product: str) -> GpuType:
    cards = tuple(card for card in gpu.cards if card.product == product)
    return gpu._replace(name=product, cards=cards)


def _index_by_product() -> dict[str, GpuType]:
    # Reversed, so that the first type to list a product wins.
    return {
        product: _select_product(gpu, product)
        for gpu in reversed(GPU_TYPES)
        for product in gpu.products
    }


def _index_by_alias() -> dict[str, GpuType]:
    """A type's own name wins over a product label that normalizes to the same string."""
    index = dict(_TYPES_BY_PRODUCT)
    for product, aliases in _PRODUCT_ALIASES.items():
        index |= dict.fromkeys(aliases, _TYPES_BY_PRODUCT[product])
    for gpu in GPU_TYPES:
        index |= {gpu.name + suffix: gpu for suffix in ("", *_ALIAS_SUFFIXES.get(gpu.name, ()))}
    return {_normalize_name(alias): gpu for alias, gpu in index.items()}


_TYPES_BY_PRODUCT = _index_by_product()
_TYPES_BY_ALIAS = _index_by_alias()


def find_gpu_type(name: str) -> GpuType | None:
    """Look up a card's exact product label, or else any alias of a type or a label."""
    return _TYPES_BY_PRODUCT.get(name) or _TYPES_BY_ALIAS.get(_normalize_name(name))


def suggest_gpu_type(name: str) -> str:
    """Return " (did you mean ...?)" for an unknown `name` that is close to a type, or else ""."""
    if find_gpu_type(name):
        return ""
    matches = get_close_matches(_normalize_name(name), _TYPES_BY_ALIAS, cutoff=0.75)
    names = dict.fromkeys(_TYPES_BY_ALIAS[match].name for match in matches)
    return f" (did you mean {' or '.join(names)}?)" if names else ""


def resolve_gpu_type(name: str, memory_mib: Collection[int] = ()) -> GpuType:
    """Look up a GPU type, or build one from `memory_mib`. An unknown type has no cards."""
    if memory_mib:
        capability = find_capability(name)
        return GpuType(name, tuple(GpuCard(name, size, capability) for size in memory_mib))
    return find_gpu_type(name) or GpuType(name, ())
