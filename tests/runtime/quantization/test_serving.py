import math
import statistics
from pydoc_data.topics import topics

import pytest
import transformers
from safetensors.torch import load_file, save_file

from llm_core.errors import EngineError
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_runtime import hardware
from llm_runtime.quantization.quantize import quantize_model
from tests.support.servers import create_symlink_copy, start_runtime
from tests.support.tiny_models import (
    compute_reference_logprobs,
    fetch_prompt_logprobs,
    load_reference_model,
    save_adapter,
)

TOKEN_IDS = list(range(1000, 1100))
cpu_only = pytest.mark.skipif(bool(hardware.list_visible_gpus()), reason="tests the CPU kernels")


def get_pydoc_text(topic, character_count):
    return " ".join(topics[topic].split())[:character_count]


@pytest.fixture(scope="module")
def measure_perplexity_ratio(smollm):
    """Return a function that divides a server's perplexity by that of transformers in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    model = load_reference_model(smollm)
    texts = [
        tokenizer.encode(get_pydoc_text(t, 1500))
        for t in ("execmodel", "objects", "import", "types")
    ]
    reference_logprob = statistics.mean(
        logprob for text in texts for logprob in compute_reference_logprobs(model, text)
    )

    def measure_ratio(server):
        logprobs = (logprob for text in texts for logprob in fetch_prompt_logprobs(server, text))
        return math.exp(reference_logprob - statistics.mean(logprobs))

    return measure_ratio


@pytest.fixture(scope="module")
def smoothed_smollm(smollm, tmp_path_factory):
    directory = create_symlink_copy(smollm, tmp_path_factory.mktemp("smoothed"))
    quantize_model(directory, None, lambda *_: None, trust_remote_code=False)
    (directory / "model.safetensors").unlink()
    return directory


def measure_logprob_error(server, reference, **fields):
    pairs = zip(
        fetch_prompt_logprobs(server, TOKEN_IDS, **fields),
        compute_reference_logprobs(reference, TOKEN_IDS),
        strict=True,
    )
    return statistics.mean(abs(served - expected) for served, expected in pairs)


@cpu_only
def test_ifq_preserves_perplexity_and_lookahead_preserves_logprobs(
    smollm, measure_perplexity_ratio
):
    def fetch_logprobs(server):
        response = server.post_chat(
            f"Copy this: {get_pydoc_text('naming', 1200)}", max_tokens=40, logprobs=True
        )
        return response.json()["choices"][0]["logprobs"]["content"]

    with start_runtime(smollm, QUANTIZATION="ifq") as server:
        assert measure_perplexity_ratio(server) < 1.02
        baseline = fetch_logprobs(server)
    with start_runtime(smollm, QUANTIZATION="ifq", USE_LOOKAHEAD="1") as server:
        assert fetch_logprobs(server) == baseline
        assert server.get_metric("lookahead_accepted_tokens_total") > 0


@cpu_only
def test_auto_serves_smoothquant_without_original_weights(
    smoothed_smollm, measure_perplexity_ratio
):
    with start_runtime(smoothed_smollm, QUANTIZATION="auto") as server:
        assert "QUANTIZATION=auto chose smoothquant" in server.log
        assert measure_perplexity_ratio(server) < 1.04


@cpu_only
@pytest.mark.parametrize(
    ("mode", "rank_count", "dtype", "min_error", "max_error"),
    [
        ("ifq", 2, "float32", 0.003, 0.03),
        ("smoothquant", 2, "float32", 0.003, 0.03),
        ("ifq_nf4", 1, "bfloat16", 0.03, 0.2),
    ],
)
def test_mode_supports_tensor_parallelism_and_adapters(
    tiny_directory, tmp_path, mode, rank_count, dtype, min_error, max_error
):
    adapted = save_adapter(
        load_reference_model(tiny_directory), tmp_path / "adapter", seed=1, base=str(tiny_directory)
    )
    flags = (
        "--adapter",
        f"tuned={tmp_path / 'adapter'}",
        "--num-gpus",
        rank_count,
        "--dtype",
        dtype,
    )
    with start_runtime(tiny_directory, *flags, QUANTIZATION=mode) as server:
        error = measure_logprob_error(server, load_reference_model(tiny_directory))
        assert min_error < error < max_error  # the lower bound shows that it is quantized
        assert (
            measure_logprob_error(server, adapted, model="tuned")
            < max_error
            < measure_logprob_error(server, adapted)
        )


@cpu_only
def test_smoothquant_file_is_ignored_without_quantization(tiny_directory):
    with start_runtime(tiny_directory, DTYPE="float32") as server:
        assert measure_logprob_error(server, load_reference_model(tiny_directory)) < 1e-4


def test_runtime_rejects_smoothquant_file_with_missing_layer(tiny_directory, tmp_path):
    directory = create_symlink_copy(tiny_directory, tmp_path)
    tensors = load_file(tiny_directory / SMOOTHQUANT_FILE)
    (directory / SMOOTHQUANT_FILE).unlink()
    # Like a third-party file: no metadata, and one-dimensional float16 scales.
    remaining_tensors = {
        name: tensor.flatten().half() if name.endswith("w_scales") else tensor
        for name, tensor in tensors.items()
        if not name.startswith("model.layers.1.mlp.up_proj")
    }
    save_file(remaining_tensors, directory / SMOOTHQUANT_FILE)
    with (
        pytest.raises(EngineError, match=r"no usable scales for model\.layers\.1\.mlp\.gate_up"),
        start_runtime(directory, QUANTIZATION="smoothquant"),
    ):
        pass


@cpu_only
def test_runtime_rejects_fp8_on_cpu_before_listening(tiny_directory, capsys):
    raises_error = pytest.raises(EngineError, match="QUANTIZATION=fp8 needs an Ada or Hopper GPU")
    with raises_error, start_runtime(tiny_directory, QUANTIZATION="fp8"):
        pass
    assert "Listening" not in capsys.readouterr().out
