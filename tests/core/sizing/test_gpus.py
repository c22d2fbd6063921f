import pytest

from llm_core.sizing.gpus import GPU_TYPES, find_capability, find_gpu_type, suggest_gpu_type


@pytest.mark.parametrize(
    ("alias", "expected"),
    [
        ("A100-80G", "A100-80GB"),
        ("a100_80gb", "A100-80GB"),
        ("A100 40GiB", "A100-40GB"),
        ("nvidia-a100-80gb", "A100-80GB"),
        ("nvidia-tesla-t4", "T4"),
        ("A10-24G", "A10"),
        ("a10g", "A10G"),
        ("V100-16G", "V100-16GB"),
        ("V100-32G", "V100"),
        ("nvidia-h100-80gb", "H100"),
        ("H100-SXM", "NVIDIA-H100-80GB-HBM3"),
        ("A100-SXM4-80GB", "NVIDIA-A100-SXM4-80GB"),
        ("4090", "RTX-4090"),
        ("rtx4090", "RTX-4090"),
        ("A6000", "RTX-A6000"),
    ],
)
def test_alias_resolves_to_its_type(alias, expected):
    assert find_gpu_type(alias).name == expected


@pytest.mark.parametrize("gpu", GPU_TYPES, ids=lambda gpu: gpu.name)
def test_no_alias_shadows_a_name_or_product_label(gpu):
    assert find_gpu_type(gpu.name.lower()) == gpu
    assert find_capability(gpu.name) == gpu.smallest_card.capability
    for product in gpu.products:
        assert find_gpu_type(product).products == [product]


@pytest.mark.parametrize("name", ["", "NVIDIA", "Tesla-T4-SHARED", "A100-SXM4-40GB-MIG-1g.5gb"])
def test_shared_or_mig_gpu_is_not_sized_as_full_card(name):
    assert find_gpu_type(name) is None


@pytest.mark.parametrize(
    ("name", "expected"), [("A100-90GB", "A100-80GB"), ("H1000", "H100"), ("L40X", "L40")]
)
def test_unknown_type_gets_a_suggestion(name, expected):
    assert expected in suggest_gpu_type(name)


@pytest.mark.parametrize("name", ["A100", "NVIDIA-L4", "Ascend910"])
def test_known_or_unrelated_type_gets_no_suggestion(name):
    assert suggest_gpu_type(name) == ""
