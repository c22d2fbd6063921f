"""Fails when a release of vLLM adds a request field that the API would silently ignore."""

import dataclasses

import pytest
from vllm.config import ModelConfig
from vllm.entrypoints.generate.base.protocol import StreamOptions
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, StructuredOutputsParams

from llm_runtime.api import protocol, unsupported_fields
from llm_runtime.engines import interface

NO_OP_FIELDS = {
    # Identification, scheduling and transport.
    *("user", "request_id", "session_id", "priority", "stream_interval"),
    # Only for vLLM's /render routes.
    *("mm_payload", "return_mm_kwargs", "return_token_offsets"),
    "routed_experts_prompt_start",  # only with returned experts
}


@pytest.mark.parametrize(
    ("vllm_type", "body_type", "unsupported", "ignored"),
    [
        (ChatCompletionRequest, protocol.ChatCompletionRequest, unsupported_fields.CHAT, set()),
        (CompletionRequest, protocol.CompletionRequest, unsupported_fields.COMPLETIONS, set()),
        (
            EmbeddingCompletionRequest,
            protocol.EmbeddingRequest,
            unsupported_fields.EMBEDDINGS,
            set(),
        ),
        (TokenizeCompletionRequest, protocol.TokenizeRequest, unsupported_fields.TOKENIZE, set()),
        # A chat's prompt does not depend on response_format here.
        (
            TokenizeChatRequest,
            protocol.TokenizeRequest,
            unsupported_fields.TOKENIZE,
            {"response_format"},
        ),
    ],
)
def test_every_field_is_read_or_rejected(vllm_type, body_type, unsupported, ignored):
    handled = {*body_type.__struct_fields__, *unsupported.fields}
    assert vllm_type.model_fields.keys() - handled - NO_OP_FIELDS == ignored


def test_every_nested_field_is_read():
    assert StreamOptions.model_fields.keys() <= set(protocol.StreamOptions.__struct_fields__)
    names = {field.name for field in dataclasses.fields(StructuredOutputsParams) if field.init}
    # The engine always sets this one.
    assert names - set(protocol.StructuredOutputs.__struct_fields__) == {"disable_any_whitespace"}


def test_logprob_limits_equal_vllms():
    assert ModelConfig.max_logprobs == interface.MAX_TOP_LOGPROBS
    assert interface.MAX_LOGPROB_TOKEN_IDS == MAX_LOGPROB_TOKEN_IDS
