import pytest

from llm_core.sizing.precision import get_default_gpu_dtype

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


@pytest.mark.parametrize(
    ("config", "with_bfloat16", "without_bfloat16"),
    [
        ({"torch_dtype": "bfloat16"}, "bfloat16", "float16"),
        ({"dtype": "bfloat16", "torch_dtype": "float16"}, "bfloat16", "float16"),
        ({"dtype": None, "text_config": {"dtype": "bfloat16"}}, "bfloat16", "float16"),
        ({"dtype": "bfloat16", "text_config": {"dtype": None}}, "bfloat16", "float16"),
        ({"torch_dtype": "float16"}, "float16", "float16"),
        ({"torch_dtype": "float32"}, "float16", "float16"),
        ({}, "float16", "float16"),
        ({"dtype": ["bfloat16"], "model_type": {}, "text_config": 1}, "float16", "float16"),
        ({"model_type": "t5", "torch_dtype": "float32"}, "bfloat16", "float32"),
        ({"model_type": "llava", "text_config": {"model_type": "gemma2"}}, "bfloat16", "float32"),
        ({"model_type": "gpt_oss"}, "bfloat16", "float32"),
        ({"model_type": "deepseek_v4"}, "bfloat16", "float32"),
        (MXFP4 | {"torch_dtype": "float16"}, "bfloat16", "float32"),
    ],
)
def test_default_gpu_dtype_follows_checkpoint_and_gpu(config, with_bfloat16, without_bfloat16):
    assert get_default_gpu_dtype(config, has_bfloat16=True) == with_bfloat16
    assert get_default_gpu_dtype(config, has_bfloat16=False) == without_bfloat16
