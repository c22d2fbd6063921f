"""These fail when a DeepSpeed upgrade changes an internal that the engine depends on.

test_serving.py covers the internals that need two ranks.
"""

import inspect

import torch
from deepspeed.module_inject.tp_shard import AutoTPMeta

from llm_runtime.engines.deepspeed import internals
from tests.runtime.engines.deepspeed.engine_harness import create_small_model


def test_init_inference_preserves_dtype():
    model = create_small_model("llama").bfloat16()
    engine = internals.init_inference(model, rank_count=1)
    assert isinstance(engine, internals.InferenceEngine)
    assert engine(input_ids=torch.tensor([[5]])).logits.dtype is torch.bfloat16


def test_torch_backend_still_calls_patched_build_shm_op():
    assert "= build_shm_op()" in inspect.getsource(internals.torch_backend.TorchBackend.__init__)


def test_sharded_layers_still_have_attributes_that_engine_reads():
    lora_a, lora_b = torch.randn(2, 8), torch.randn(4, 2)
    for layer_type in (*internals.SHARDED_LINEAR_TYPES, internals.layers.LmHeadLinearAllreduce):
        shard = layer_type(torch.nn.Linear(8, 4), None, tp_meta=AutoTPMeta())
        sharded_a, sharded_b = internals.shard_lora_weights(shard, lora_a, lora_b)
        torch.testing.assert_close(sharded_b @ sharded_a, lora_b @ lora_a)
    assert internals.ShardInfo.from_layer(shard) == (slice(0, 8), None)
