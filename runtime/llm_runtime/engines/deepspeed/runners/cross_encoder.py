"""Runs a cross-encoder, which returns one logit for each pair of texts."""

import torch

from llm_runtime.engines.deepspeed.runners.embedding import PoolingRunner
from llm_runtime.engines.deepspeed.runners.interface import ScheduledChunk
from llm_runtime.quantization.int8 import Tensor


class CrossEncoderRunner(PoolingRunner):
    def run(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        model, inputs = self._model, self._build_inputs(chunks)
        mask = inputs["attention_mask"]
        if any(chunk.second_segment_start for chunk in chunks):
            starts = model.create_tensor([[chunk.second_segment_start or 0] for chunk in chunks])
            positions = torch.arange(mask.shape[1], device=mask.device)
            inputs["token_type_ids"] = mask * (positions >= starts)
        # A decoder finds its last token by the padding token's id, and not by the mask.
        if (padding_id := getattr(model.config, "pad_token_id", None)) is not None:
            inputs["input_ids"].masked_fill_(mask == 0, padding_id)
        return list(model(chunks[0].adapter, **inputs).logits)
