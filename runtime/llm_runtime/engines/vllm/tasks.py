"""Selects a model's task, and builds vLLM's inputs for the tasks other than generation."""

import os
from collections.abc import Collection

import numpy as np
from vllm import EngineArgs, ModelRegistry, PoolingParams
from vllm.config import ModelConfig
from vllm.inputs import EngineInput, TokensPrompt
from vllm.renderers import BaseRenderer

from llm_core.errors import ModelError
from llm_core.model_files.architectures import is_cross_encoder, is_whisper
from llm_core.openai.tasks import Task
from llm_runtime.engines.interface import (
    AUDIO_SAMPLE_RATE,
    AudioRequest,
    EngineRequest,
    PoolingOptions,
)
from llm_runtime.engines.vllm.backend import JsonConfig, get_backend

_WHISPER_VARIABLE = "LLMSERVICE_WHISPER"  # tells the ranks that vLLM spawns


def configure_task_args(args: EngineArgs, config: JsonConfig) -> None:
    if is_whisper(config) or is_cross_encoder(config):
        args.kv_offloading_size = None  # they have no prefix cache, and Whisper would not start
    if is_whisper(config):
        os.environ[_WHISPER_VARIABLE] = "1"
        register_whisper()


def register_whisper() -> None:
    """Replace vLLM's Whisper class, if this engine loads Whisper. Importing it is slow."""
    if _WHISPER_VARIABLE in os.environ:
        from llm_runtime.engines.vllm.whisper_model import TimestampMergingWhisper

        ModelRegistry.models.pop("WhisperForConditionalGeneration")  # vLLM would log a warning
        ModelRegistry.register_model("WhisperForConditionalGeneration", TimestampMergingWhisper)


def select_task(vllm_tasks: Collection[str], model_config: ModelConfig) -> Task:
    if "generate" in vllm_tasks:
        return "generate"
    if model_config.hf_config.model_type == "whisper":
        return "transcribe"
    if "embed" in vllm_tasks:
        return "embed"
    if "classify" in vllm_tasks and model_config.hf_config.num_labels == 1:
        return "rerank"
    raise ModelError(
        f"{model_config.model} is not a text generation, embedding, cross-encoder or Whisper "
        "model, so it cannot be served"
    )


def build_pooling_params(request: EngineRequest, task: Task) -> PoolingParams:
    options = request.pooling or PoolingOptions()
    if task == "embed":
        return PoolingParams(task="embed", dimensions=options.dimensions)
    params = PoolingParams(task="classify", use_activation=False)  # the API layer applies it
    if (start := options.second_segment_start) is not None:
        token_types = get_backend().encode_token_types(start, len(request.token_ids))
        params.extra_kwargs = {"compressed_token_type_ids": token_types}
    return params


def build_audio_input(request: AudioRequest, renderer: BaseRenderer) -> EngineInput:
    """Compute the spectrogram of the request's audio, as the input of the encoder."""
    waveform = np.frombuffer(request.audio, np.int16).astype(np.float32) / 2**15
    encoder_prompt = TokensPrompt(
        prompt_token_ids=[0],  # a placeholder, which vLLM repeats for each encoder position
        multi_modal_data={"audio": (waveform, AUDIO_SAMPLE_RATE)},
    )
    decoder_prompt = TokensPrompt(prompt_token_ids=request.token_ids)
    (prompt,) = renderer.render_cmpl(
        [{"encoder_prompt": encoder_prompt, "decoder_prompt": decoder_prompt}]
    )
    assert prompt["type"] == "enc_dec"
    # vLLM 0.32 inserts a second start token before a prompt that begins with previous text.
    prompt["decoder_prompt"]["prompt_token_ids"] = request.token_ids
    return prompt
