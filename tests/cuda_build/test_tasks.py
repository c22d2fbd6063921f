"""Cross-encoders and Whisper, on vLLM's real configuration and input processor."""

import pytest
import torch
from vllm import SamplingParams
from vllm.entrypoints.pooling.scoring.protocol import RerankRequest, ScoreTextRequest
from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids
from vllm.model_executor.model_loader import get_model_cls
from vllm.v1.engine.input_processor import InputProcessor

from llm_runtime.api import rerank, unsupported_fields
from llm_runtime.engines.interface import AudioRequest, EngineRequest, PoolingOptions
from llm_runtime.engines.vllm.tasks import build_audio_input, build_pooling_params, select_task
from llm_runtime.engines.vllm.whisper_model import TimestampMergingWhisper
from tests.cuda_build.engine_builders import build_fake_vllm_config
from tests.cuda_build.test_request_fields import NO_OP_FIELDS
from tests.support.generated_task_models import create_chirp, write_cross_encoder, write_whisper


def test_cross_encoder_request_has_the_token_types_of_vllms_own_server(tmp_path):
    config = build_fake_vllm_config(write_cross_encoder(tmp_path), USE_LOOKAHEAD="1")
    assert select_task(["classify"], config.model_config) == "rerank"
    request = EngineRequest([2, 9, 3, 9, 3], pooling=PoolingOptions(second_segment_start=3))
    params = build_pooling_params(request, "rerank")
    params.verify(config.model_config)
    assert params.use_activation is False
    expected = compress_token_type_ids([0, 0, 0, 1, 1])
    assert params.extra_kwargs == {"compressed_token_type_ids": expected}


def test_whisper_request_has_a_spectrogram_and_its_own_prompt(tmp_path):
    config = build_fake_vllm_config(write_whisper(tmp_path), USE_LOOKAHEAD="1", KV_OFFLOAD_GIB="1")
    assert select_task(["transcription"], config.model_config) == "transcribe"
    assert get_model_cls(config.model_config) is TimestampMergingWhisper
    assert (config.speculative_config, config.kv_transfer_config) == (None, None)
    processor = InputProcessor(config)
    request = AudioRequest([7, 8, 9], audio=create_chirp(3, 200).tobytes())
    prompt = build_audio_input(request, processor.renderer)
    core_request = processor.process_inputs("1", prompt, SamplingParams(), ("transcription",))
    assert list(core_request.prompt_token_ids) == [7, 8, 9]
    (feature,) = core_request.mm_features
    assert feature.mm_position.length == 1500
    assert feature.data["input_features"].data.shape == torch.Size([80, 3000])


@pytest.mark.parametrize(
    ("vllm_type", "body_type"),
    [(RerankRequest, rerank.RerankRequest), (ScoreTextRequest, rerank.ScoreRequest)],
)
def test_every_scoring_field_is_read_or_rejected(vllm_type, body_type):
    handled = {*body_type.__struct_fields__, *unsupported_fields.SCORING.fields}
    assert vllm_type.model_fields.keys() - handled - NO_OP_FIELDS == set()
