from pathlib import Path

import pytest
from pydantic import SecretStr

from llm_core.errors import ModelError, SettingError
from llm_core.settings import Settings, apply_model_settings_file, read_settings
from llm_core.settings.reference import format_help, replace_settings_table
from llm_core.settings.table import SETTING_INFO, get_flag_name

# Flag, variable, text and parsed value. Listed here because other products use these names too.
SETTINGS = [
    ("model-path", "MODEL_PATH", "/m", "/m"),
    ("model-id", "MODEL_ID", "百川", "百川"),
    ("conv-template", "CONV_TEMPLATE", "chatml", "chatml"),
    ("num-gpus", "TP", "2", 2),
    ("worker-num", "WORKER_NUM", "3", 3),
    ("limit-worker-concurrency", "MAX_CONCURRENCY", "7", 7),
    ("max-waiting", "MAX_WAITING", "0", 0),
    ("dtype", "DTYPE", "bfloat16", "bfloat16"),
    ("seed", "SEED", "-5", -5),
    ("max-model-len", "MAX_MODEL_LEN", "4096", 4096),
    ("api-keys-dir", "API_KEYS_DIR", "/keys", "/keys"),
    (
        "allowed-image-hosts",
        "ALLOWED_IMAGE_HOSTS",
        "a.example, b.example",
        ("a.example", "b.example"),
    ),
    ("share-cache-across-keys", "SHARE_CACHE_ACROSS_KEYS", "1", True),
    ("quantization", "QUANTIZATION", "ifq_nf4", "ifq_nf4"),
    ("use-lookahead", "USE_LOOKAHEAD", "TRUE", True),
    ("num-speculative-tokens", "NUM_SPECULATIVE_TOKENS", "6", 6),
    ("max-num-batched-tokens", "MAX_NUM_BATCHED_TOKENS", "512", 512),
    ("max-num-seqs", "MAX_NUM_SEQS", "8", 8),
    ("gpu-memory-utilization", "GPU_MEMORY_UTILIZATION", "0.5", 0.5),
    ("enforce-eager", "ENFORCE_EAGER", "0", False),
    ("kv-offload-gib", "KV_OFFLOAD_GIB", "7.5", 7.5),
    ("ds-dtype", "DS_DTYPE", "int8", "int8"),
    ("max-batch-size", "MAX_BATCH_SIZE", "4", 4),
    ("batch-wait-timeout", "BATCH_WAIT_TIMEOUT", "0.02", 0.02),
    ("trust-remote-code", "TRUST_REMOTE_CODE", "1", True),
    ("adapter", "ADAPTERS", "sql=/a=1,law=/b", {"sql": "/a=1", "law": "/b"}),
    ("base-model-path", "BASE_MODEL_PATH", "/base", "/base"),
    ("stall-timeout", "STALL_TIMEOUT", "30", 30),
    ("engine", "ENGINE", "deepspeed", "deepspeed"),
    ("host", "LISTEN_HOST", "::", "::"),
    ("port", "LISTEN_PORT", "80", 80),
    ("public-port", "PUBLIC_PORT", "8502", 8502),
    ("num-nodes", "NUM_NODES", "2", 2),
    ("node-rank", "NODE_RANK", "0", 0),
    ("leader-host", "LEADER_HOST", "first.example", "first.example"),
    ("router-token-file", "ROUTER_TOKEN_FILE", "/token", "/token"),
    ("group-secret", "GROUP_SECRET", "s" * 16, SecretStr("s" * 16)),
    ("leader-port", "LEADER_PORT", "7000", 7000),
]


@pytest.mark.parametrize(("name", "variable", "text", "value"), SETTINGS)
def test_setting_is_read_from_variable_and_every_flag_form(name, variable, text, value):
    field = name.replace("-", "_")
    engine = {"ENGINE": SETTING_INFO[field].only_engine or "vllm"}
    for args in ([f"--{name}", text], [f"--{name}={text}"], [f"--{field}", text]):
        assert getattr(read_settings(args, engine), field) == value
    assert getattr(read_settings([], engine | {variable: text}), field) == value


def test_settings_use_defaults_when_variables_are_empty():
    settings = read_settings([], {"TP": "", "DTYPE": " ", "PEFT_SHARE_BASE_WEIGHTS": "true"})
    assert settings == Settings()
    assert (settings.model_path, settings.host, settings.port) == ("/data/model", "127.0.0.1", 8501)
    assert (settings.concurrency, settings.max_waiting, settings.enforce_eager) == (128, 1024, None)
    assert Settings(engine="deepspeed").concurrency == 32


def test_flag_overrides_variable_which_overrides_settings_file(tmp_path):
    (tmp_path / "ti_model_config.json").write_text(
        '{"model_id": "file", "conv_template_name": "t"}'
    )

    def read_model_id(args, environ):
        return apply_model_settings_file(read_settings(args, environ), tmp_path).model_id

    assert read_model_id(["--model-id", "flag"], {"MODEL_ID": "variable"}) == "flag"
    assert read_model_id([], {"MODEL_ID": "variable"}) == "variable"
    assert read_model_id([], {"MODEL_ID": ""}) == "file"
    assert apply_model_settings_file(Settings(), tmp_path).conv_template == "t"


def test_read_settings_parses_boolean_repeated_and_engine_flags():
    args = "--trust-remote-code --adapter a=/a --load-8bit --adapter b=/b -- --block-size 32"
    settings = read_settings(args.split(), {})
    assert settings.trust_remote_code
    assert settings.adapter == {"a": "/a", "b": "/b"}
    assert settings.quantization == "ifq"
    assert settings.engine_args == ("--block-size", "32")
    assert read_settings(["--load-8bit"], {"ENGINE": "deepspeed"}).ds_dtype == "int8"


@pytest.mark.parametrize(
    ("args", "environ", "message"),
    [
        (
            "",
            {"QUANTIZATION": "int8"},
            "QUANTIZATION=int8 .* none, ifq, ifq_nf4, fp8, smoothquant or auto",
        ),
        ("", {"TP": "0"}, "TP=0 .* an integer from 1$"),
        ("", {"TP": "1\n2"}, r"TP='1\\n2'"),
        ("", {"GPU_MEMORY_UTILIZATION": "nan"}, "a number above 0 up to 1$"),
        ("", {"USE_LOOKAHEAD": "2"}, "0, 1, true or false"),
        ("", {"OPENAI_API_KEYS": " , "}, "^OPENAI_API_KEYS is not allowed"),
        ("", {"ADAPTERS": "/a"}, "NAME=PATH"),
        ("--adapter a=/a --adapter a=/b", {}, "distinct names"),
        ("--port", {}, "--port needs a value; use an integer from 0 up to 65535"),
        ("--api-keys=", {}, "--api-keys needs a value"),
        ("--max-model-length 4", {}, r"not a flag of run \(did you mean --max-model-len"),
        ("--api-keys one, secret", {}, "^(?!.*secret).*where a flag should"),
        ("", {"MAX_BATCH_SIZE": "4"}, "MAX_BATCH_SIZE=4 is a setting of angel-deepspeed"),
        (
            "--max-num-seqs 4",
            {"ENGINE": "deepspeed"},
            "--max-num-seqs=4 is a setting of angel-vllm",
        ),
        ("-- --block-size 8", {"ENGINE": "deepspeed"}, "for vLLM"),
    ],
)
def test_invalid_setting_error_names_setting_and_allowed_values(args, environ, message):
    with pytest.raises(SettingError, match=message):
        read_settings(args.split(), environ)


def test_setting_of_other_engine_is_accepted_at_its_default():
    assert read_settings([], {"MAX_BATCH_SIZE": "16", "DS_DTYPE": "float16"}).engine == "vllm"
    assert read_settings([], {"ENGINE": "deepspeed", "QUANTIZATION": "none"}).engine == "deepspeed"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_file_accepts_windows_encodings_and_line_endings(tmp_path, encoding):
    text = '{\r\n\t"model_id": "百川 ",\r\n\t"conv_template_name": ""\r\n}\r\n'
    (tmp_path / "ti_model_config.json").write_bytes(text.encode(encoding))
    settings = apply_model_settings_file(Settings(), tmp_path)
    assert (settings.model_id, settings.conv_template) == ("百川", None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n "model_id": "a",\n}', "not valid JSON at line [23], column"),
        (b'{"model_ID": "a"}', "unknown key 'model_ID'; its keys are model_id and conv_"),
        (b'{"model_id": 7}', "model_id must be text"),
        (b"[]", "must hold a JSON object"),
        (b"", "not valid JSON at line 1"),
        ('{"model_id": "百川"}'.encode("gbk"), "not UTF-8"),
        (b"[" * 1_000_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_invalid_settings_file_error_names_file_and_cause(tmp_path, content, message):
    (tmp_path / "ti_model_config.json").write_bytes(content)
    with pytest.raises(ModelError, match=f"ti_model_config.json.*{message}"):
        apply_model_settings_file(Settings(), tmp_path)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"NODE_RANK": "2"}, "NODE_RANK=2 is not a rank of NUM_NODES=2"),
        ({"NODE_RANK": "1"}, "needs LEADER_HOST"),
        ({"WORKER_NUM": "2"}, "WORKER_NUM=2 cannot span 2 nodes"),
        ({"TP": "3"}, "TP=3 is not divisible by NUM_NODES=2"),
        ({"ENGINE": "deepspeed"}, "NUM_NODES=2 is a setting of angel-vllm"),
    ],
)
def test_invalid_multi_node_settings_are_rejected(environ, message):
    with pytest.raises(SettingError, match=message):
        read_settings([], {"NUM_NODES": "2"} | environ)


@pytest.mark.parametrize("variable", ["OPENAI_API_KEYS", "API_KEYS_DIR"])
def test_empty_api_key_variable_is_rejected_with_public_port(variable):
    assert read_settings([], {variable: " "}) == Settings()
    with pytest.raises(SettingError, match=f"{variable} is empty"):
        read_settings([], {variable: " ", "PUBLIC_PORT": "8502"})


def test_help_and_reference_page_list_every_setting():
    assert all(
        f"{get_flag_name(name)}, {info.env_var}" in format_help()
        for name, info in SETTING_INFO.items()
    )
    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    outdated = page.replace("| `--dtype` |", "| `--old` |")
    assert replace_settings_table(outdated) == page != outdated, "stale; run `make crds`"


@pytest.mark.parametrize(
    "args",
    [["--max-model-len 8192"], [" --api-keys secret --port=1"], ["--", "--block-size\t32"]],
)
def test_flag_and_value_in_one_argument_get_advice_to_split(args):
    flag = args[-1].split()[0]
    with pytest.raises(SettingError, match=f"split them .* or write {flag}=VALUE$") as error:
        read_settings(args, {})
    assert "secret" not in str(error.value)
    assert read_settings(["--model-id=my model"], {}).model_id == "my model"
