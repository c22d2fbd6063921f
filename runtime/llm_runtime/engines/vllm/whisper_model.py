"""vLLM's Whisper, with the reference decoder's rule for sampling timestamps.

The probability of "a segment ends here" is spread over many neighbouring timestamp tokens, so each
alone loses to a text token. Without the rule, a subtitle often spans a whole 30-second window.
"""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.models.whisper import WhisperForConditionalGeneration
from vllm.tokenizers import cached_tokenizer_from_config


class TimestampMergingWhisper(WhisperForConditionalGeneration):  # type: ignore[misc]
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
        self._first_timestamp_id = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = super().compute_logits(hidden_states)
        if logits is not None:  # only one rank has them
            _merge_into_largest(logits[:, self._first_timestamp_id :])
        return logits


def _merge_into_largest(logits: torch.Tensor) -> None:
    """Move all the probability of each row's tokens to its most likely one, in place."""
    total, index = logits.logsumexp(-1, keepdim=True), logits.argmax(-1, keepdim=True)
    logits.fill_(torch.finfo(logits.dtype).min).scatter_(-1, index, total)
