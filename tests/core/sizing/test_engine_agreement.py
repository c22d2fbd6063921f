"""`inspect` rejects what an engine cannot serve, and reports the context that it serves."""

import json

import pytest

from benchmarks.model_shapes import CONFIGS, write_model

LLAMA = CONFIGS["Llama-2-7B"]
BERT = LLAMA | {"model_type": "bert", "architectures": ["BertModel"]}
BERT |= {"max_position_embeddings": 512}


@pytest.fixture
def create_model(tmp_path):
    def write_files(config, file_names=()):
        directory = write_model(tmp_path / "model", config)
        for name in file_names:
            (directory / name).write_text("{}")
        return directory

    return write_files


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
def test_gemma3_context_is_not_scaled_twice(inspect, create_model, engine):
    directory = create_model(LLAMA)
    text_config = {
        "model_type": "gemma3_text",
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    config = {"model_type": "gemma3", "text_config": text_config}
    (directory / "config.json").write_text(json.dumps(config))
    assert inspect(directory, "L40S", ENGINE=engine).model_context == 131_072


def test_only_vllm_applies_the_sentence_transformers_limit(inspect, create_model):
    directory = create_model(BERT)
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    report = inspect(directory, "L40S")
    assert (report.model_context, report.context) == (256, 256)
    assert "context of 256 tokens" in inspect(directory, MAX_MODEL_LEN=512).message
    assert inspect(directory, ENGINE="deepspeed").model_context == 512


def test_longrope_default_is_below_its_maximum(inspect, create_model):
    longrope = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 1024}
    directory = create_model(LLAMA | longrope)
    assert inspect(directory).model_context == 1024
    assert [inspect(directory, MAX_MODEL_LEN=length).fits for length in (4096, 4097)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "model_type", ["bert", "xlm-roberta", "mpnet", "t5", "rwkv", "bloom", "mamba"]
)
def test_deepspeed_context_length_matches_engine(inspect, create_model, model_type):
    from transformers import AutoConfig

    from llm_runtime.engines.deepspeed.capacity import resolve_context_length

    directory, config = create_model(LLAMA), AutoConfig.for_model(model_type)
    config.save_pretrained(directory)
    assert inspect(directory, ENGINE="deepspeed").model_context == resolve_context_length(
        config, None
    )


@pytest.mark.parametrize("changes", [{"model_type": "novel"}, {"mamba_d_state": 16}])
def test_weights_alone_rule_out_an_unsized_architecture(inspect, create_model, changes):
    report = inspect(create_model(CONFIGS["Llama-2-70B"] | changes), "A10", 1)
    assert (report.fits, report.reason) == (False, "DoesNotFit")
    assert "the weights alone take 128.5 GiB" in report.message
    assert "8 × A10" in report.remedies


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, "is a text classifier"),
        ({"architectures": ["Qwen2ForProcessRewardModel"]}, "is a reward model"),
        ({"architectures": ["Wav2Vec2ForCTC"]}, "is a speech model"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX format"),
        ({"quantization_config": {"quant_method": "exl2"}}, "exl2 format"),
    ],
)
def test_unservable_model_is_named(inspect, create_model, engine, changes, expected):
    report = inspect(create_model(LLAMA | changes), ENGINE=engine)
    assert (report.fits, report.reason) == (False, "EngineCannotLoad")
    assert expected in report.message


def test_classifier_passes_when_converted_or_behind_another_server(inspect, create_model):
    config = BERT | {"architectures": ["BertForSequenceClassification"]}
    directory = create_model(config, ["modules.json"])
    assert inspect(directory, None, None, "--", "--convert", "embed").fits
    assert inspect(directory, ENGINE="deepspeed").fits
    assert inspect(directory, files_only=True).reason == "NotSized"


def test_bitsandbytes_checkpoint_is_rejected_only_for_stock_vllm(inspect, create_model):
    directory = create_model(LLAMA | {"quantization_config": {"quant_method": "bitsandbytes"}})
    assert "bitsandbytes format" in inspect(directory, "A10").message
    assert inspect(directory, "A10", custom_image=True).fits


@pytest.mark.parametrize(
    ("file_names", "expected"),
    [
        (["model-Q4_K_M.gguf"], "GGUF"),
        (["config.json", "model-Q4_K_M.gguf"], "GGUF"),
        (["config.json", "tokenizer.json", "model.onnx"], "ONNX"),
        (["config.json", "model.bin", "vocabulary.json"], "CTranslate2"),
        (["config.json", "openvino_model.bin", "openvino_model.xml"], "OpenVINO"),
        (["config.json", "rank0.engine"], "TensorRT-LLM"),
        (["params.json", "consolidated.safetensors"], "Meta's or Mistral's native"),
        (["model_index.json"], "Diffusers"),
    ],
)
def test_other_runtimes_format_is_named(inspect, tmp_path, file_names, expected):
    for name in file_names:
        (tmp_path / name).write_text("{}")
    assert f"is in {expected} format" in inspect(tmp_path).message


def test_other_formats_beside_a_checkpoint_are_ignored(inspect, create_model):
    assert inspect(create_model(LLAMA, ["model.onnx", "tf_model.h5", "model.gguf"])).fits


@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-8-sig", "starts with a byte-order mark"), ("utf-16", "is UTF-16")]
)
@pytest.mark.parametrize(
    ("name", "fits_on_deepspeed"),
    [
        ("config.json", False),
        ("tokenizer.json", False),
        ("tokenizer_config.json", False),
        ("model.safetensors.index.json", False),
        ("sentence_bert_config.json", True),
    ],
)
def test_encoding_that_the_engine_cannot_parse_is_named(
    inspect, create_model, name, fits_on_deepspeed, encoding, cause
):
    directory = create_model(LLAMA, ["tokenizer_config.json", "sentence_bert_config.json"])
    path = directory / name
    path.write_text(path.read_text(), encoding)
    assert f"{name} {cause}" in inspect(directory).message
    assert inspect(directory, ENGINE="deepspeed").fits is fits_on_deepspeed
