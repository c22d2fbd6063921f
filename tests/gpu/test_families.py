"""The mapped families whose positions or adapters need code of their own."""

import pytest

from tests.gpu.reference import MAX_ROUNDING_ERROR, compute_mean_error
from tests.runtime.families import reference, source_checkpoints
from tests.support.tiny_models import stream_completion

pytestmark = pytest.mark.gpu

FLAGS_BY_FAMILY = {
    "qwen": [],
    "chatglm3": [],
    "baichuan2-13b": ["--attention-backend=TRITON_ATTN"],  # ALiBi, on every GPU
}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in FLAGS_BY_FAMILY]
)
def test_family_matches_reference(family, tmp_path, start_server):
    directory = source_checkpoints.write_checkpoint(family, tmp_path / family)
    adapted_weights = source_checkpoints.write_adapter(family, tmp_path / "tuned")
    variables = {"ADAPTERS": f"tuned={tmp_path / 'tuned'}", "DTYPE": "float16"}
    variables |= {"MAX_MODEL_LEN": str(source_checkpoints.CONTEXT_LENGTH)}
    with start_server(directory, *FLAGS_BY_FAMILY[family], **variables) as server:
        for name, weights in ((None, None), ("tuned", adapted_weights)):
            for length in source_checkpoints.PROMPT_LENGTHS:
                prompt = source_checkpoints.TOKEN_IDS[:length]
                token_ids, logprobs = stream_completion(server, prompt, max_tokens=8, model=name)
                expected = reference.compute_logprobs(family, prompt + token_ids, length, weights)
                assert compute_mean_error(logprobs, expected[-8:]) < MAX_ROUNDING_ERROR
