"""Every setting of the runtime: the source of its flags, variables, `--help` and reference."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from llm_core.contracts import container
from llm_core.http.urls import is_http_url, normalize_origin

EngineName = Literal["vllm", "deepspeed"]


@dataclass(frozen=True)
class SettingInfo:
    """How a field appears to users. Its flag is the field's name with dashes."""

    env_var: str
    description: str
    only_engine: EngineName | None = None
    default_description: str = "none"  # what an empty default means
    value_description: str | None = None  # the allowed values, if the type does not imply them


def _split_on_commas(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise ValueError("no items")
    return items


def _parse_named_paths(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    pairs = [[side.strip() for side in item.split("=", 1)] for item in _split_on_commas(text)]
    paths = {name: path for name, path in pairs if name and path}
    if len(paths) != len(pairs):
        raise ValueError("an empty or repeated name")
    return paths


def _validate_http_url(text: str) -> str:
    if not is_http_url(text) or "@" in urlsplit(text).netloc:
        raise ValueError("not an HTTP URL")
    return text


def _validate_header_value(key: SecretStr) -> SecretStr:
    if not key.get_secret_value().isprintable():
        raise ValueError("a control character")
    return key


PositiveInt32 = Annotated[int, Field(ge=1, le=2**31 - 1)]
CommaSeparated = BeforeValidator(_split_on_commas)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model_path: Annotated[
        str,
        SettingInfo(
            "MODEL_PATH",
            "A Hugging Face model directory, a hub id, or a store's URL.",
        ),
    ] = container.MODEL_PATH
    model_id: Annotated[
        str | None,
        SettingInfo(
            "MODEL_ID",
            "The served model name. It also selects the chat template.",
            default_description="the directory's name",
        ),
    ] = None
    conv_template: Annotated[
        str | None,
        SettingInfo(
            "CONV_TEMPLATE",
            "A chat template's name, or a Jinja file.",
            default_description="the model's",
        ),
    ] = None
    num_gpus: Annotated[
        PositiveInt32 | None,
        SettingInfo(
            "TP",
            "Tensor-parallel size, over all nodes. On a CPU: processes.",
            default_description=(
                "on vLLM, all the GPUs ÷ workers, or one for each node; on DeepSpeed, 1"
            ),
        ),
    ] = None
    worker_num: Annotated[
        PositiveInt32,
        SettingInfo("WORKER_NUM", "Copies of the model behind the port, each on its own GPUs."),
    ] = 1
    limit_worker_concurrency: Annotated[
        PositiveInt32 | None,
        SettingInfo(
            "MAX_CONCURRENCY",
            "Concurrent requests for each worker; more are queued in arrival order.",
            default_description="128 on vLLM, 32 on DeepSpeed",
        ),
    ] = None
    max_waiting: Annotated[
        int, Field(ge=0), SettingInfo("MAX_WAITING", "The request queue's size; more get a 429.")
    ] = 1024
    dtype: Annotated[
        Literal["auto", "float16", "bfloat16", "float32"] | None,
        SettingInfo(
            "DTYPE",
            "The compute dtype. `auto` is the checkpoint's.",
            default_description=(
                "bfloat16 if checkpoint and GPU have it, else float16; on a CPU its fastest"
            ),
        ),
    ] = None
    seed: Annotated[
        Annotated[int, Field(ge=-(2**63), le=2**63 - 1)] | None,
        SettingInfo(
            "SEED",
            "The sampling seed for requests that set none.",
            value_description="a 64-bit integer",
        ),
    ] = None
    max_model_len: Annotated[
        PositiveInt32 | None,
        SettingInfo(
            "MAX_MODEL_LEN",
            "The context length, in tokens.",
            default_description="the model's, or the largest that fits",
        ),
    ] = None
    api_keys: Annotated[
        tuple[SecretStr, ...],
        CommaSeparated,
        SettingInfo(
            "OPENAI_API_KEYS", "Bearer keys.", value_description="keys, separated by commas"
        ),
    ] = ()
    api_keys_dir: Annotated[
        str | None,
        SettingInfo(
            "API_KEYS_DIR",
            "A directory with one key per file, named for its owner. Reloaded every second.",
        ),
    ] = None
    share_cache_across_keys: Annotated[
        bool,
        SettingInfo(
            "SHARE_CACHE_ACROSS_KEYS",
            "Let all keys use one prefix cache and lookahead history. One key can then detect "
            "what another has sent.",
        ),
    ] = False
    allowed_origins: Annotated[
        tuple[Annotated[str, AfterValidator(normalize_origin)], ...],
        CommaSeparated,
        SettingInfo(
            "ALLOWED_ORIGINS",
            "The web origins whose pages may call the API (CORS).",
            value_description="origins like https://app.example.com, separated by commas",
        ),
    ] = ()
    allowed_image_hosts: Annotated[
        tuple[str, ...],
        CommaSeparated,
        SettingInfo(
            "ALLOWED_IMAGE_HOSTS",
            "The hosts that image URLs may be fetched from.",
            value_description="host names, separated by commas",
        ),
    ] = ()
    moderation_url: Annotated[
        Annotated[str, AfterValidator(_validate_http_url)] | None,
        SettingInfo(
            "MODERATION_URL",
            "Moderates the playground's messages and completions. If it fails, they are blocked.",
            value_description="the http or https URL of a /v1/moderations, with no password in it",
        ),
    ] = None
    moderation_api_key: Annotated[
        Annotated[SecretStr, AfterValidator(_validate_header_value)] | None,
        SettingInfo(
            "MODERATION_API_KEY",
            "The bearer key for MODERATION_URL.",
            value_description="one line of text",
        ),
    ] = None
    quantization: Annotated[
        Literal["none", "ifq", "ifq_nf4", "fp8", "smoothquant", "auto"],
        SettingInfo(
            "QUANTIZATION", "How to quantize the weights while loading.", only_engine="vllm"
        ),
    ] = "none"
    use_lookahead: Annotated[
        bool,
        SettingInfo("USE_LOOKAHEAD", "Speculative decoding, with drafts from earlier text."),
    ] = False
    num_speculative_tokens: Annotated[
        int, Field(ge=1, le=64), SettingInfo("NUM_SPECULATIVE_TOKENS", "The maximum draft length.")
    ] = 8
    max_num_batched_tokens: Annotated[
        PositiveInt32 | None,
        SettingInfo(
            "MAX_NUM_BATCHED_TOKENS",
            "Tokens in one step. Longer prompts use chunked prefill.",
            only_engine="vllm",
            default_description="the context length, kept between 2048 and 8192",
        ),
    ] = None
    max_num_seqs: Annotated[
        PositiveInt32, SettingInfo("MAX_NUM_SEQS", "Sequences in one step.", only_engine="vllm")
    ] = 256
    gpu_memory_utilization: Annotated[
        float,
        Field(gt=0, le=1),
        SettingInfo(
            "GPU_MEMORY_UTILIZATION",
            "The fraction of each GPU's memory to use. On a CPU: of the container's limit.",
            only_engine="vllm",
        ),
    ] = 0.9
    enforce_eager: Annotated[
        bool | None,
        SettingInfo(
            "ENFORCE_EAGER",
            "1 turns off CUDA graphs. 0 adds compilation, which lengthens every start.",
            only_engine="vllm",
            default_description="CUDA graphs without compilation; on a CPU, 1",
        ),
    ] = None
    kv_offload_gib: Annotated[
        float,
        Field(ge=0, le=2**20),
        SettingInfo(
            "KV_OFFLOAD_GIB",
            "GiB of host memory for KV blocks evicted from the GPU: for each worker, summed "
            "over its ranks. 0 turns it off. Not on a CPU.",
            only_engine="vllm",
        ),
    ] = 0
    ds_dtype: Annotated[
        Literal["float16", "bfloat16", "int8"] | None,
        SettingInfo(
            "DS_DTYPE",
            "The weights' dtype.",
            only_engine="deepspeed",
            default_description="as DTYPE",
        ),
    ] = None
    max_batch_size: Annotated[
        PositiveInt32,
        SettingInfo("MAX_BATCH_SIZE", "Requests in one batch.", only_engine="deepspeed"),
    ] = 16
    batch_wait_timeout: Annotated[
        float,
        Field(ge=0),
        SettingInfo(
            "BATCH_WAIT_TIMEOUT", "Seconds to wait for a fuller batch.", only_engine="deepspeed"
        ),
    ] = 0.1
    trust_remote_code: Annotated[
        bool, SettingInfo("TRUST_REMOTE_CODE", "Allow code from the model directory to run.")
    ] = False
    adapter: Annotated[
        dict[str, str],
        BeforeValidator(_parse_named_paths),
        SettingInfo(
            "ADAPTERS",
            "LoRA adapters over the one base, chosen by a request's `model`. The flag repeats.",
            value_description="NAME=PATH pairs with distinct names, separated by commas",
        ),
    ] = {}
    adapters_file: Annotated[
        str | None,
        SettingInfo(
            "ADAPTERS_FILE",
            "A JSON object of more adapters' directories, by name. Changes to it or to their "
            "files apply without a restart.",
        ),
    ] = None
    max_lora_rank: Annotated[
        Annotated[int, Field(ge=1, le=512)] | None,
        SettingInfo(
            "MAX_LORA_RANK",
            "Reserve LoRA buffers of this rank, so that adding adapters restarts no engine.",
            default_description="what the adapters need",
            only_engine="vllm",
        ),
    ] = None
    base_model_path: Annotated[
        str | None,
        SettingInfo(
            "BASE_MODEL_PATH",
            "Where the base model is, when MODEL_PATH is a PEFT adapter.",
            default_description="from adapter_config.json",
        ),
    ] = None
    model_repository: Annotated[
        str | None,
        SettingInfo(
            "MODEL_REPOSITORY",
            "Serve each model directory under this one by its name, in place of MODEL_PATH.",
        ),
    ] = None
    max_loaded_models: Annotated[
        PositiveInt32 | None,
        SettingInfo(
            "MAX_LOADED_MODELS",
            "The repository's models that may be on the device at once.",
            default_description="as many as fit",
        ),
    ] = None
    model_cache_gib: Annotated[
        Annotated[float, Field(ge=0, le=2**20)] | None,
        SettingInfo(
            "MODEL_CACHE_GIB",
            "GiB of host memory for the repository's weights and tokenizers.",
            only_engine="vllm",
            default_description="half of the memory limit, or a quarter on a CPU",
        ),
    ] = None
    model_time_slice: Annotated[
        float,
        Field(ge=0, le=3600),
        SettingInfo(
            "MODEL_TIME_SLICE",
            "Seconds that a busy model keeps admitting requests while another waits to load.",
        ),
    ] = 2
    stall_timeout: Annotated[
        Annotated[float, Field(gt=0)] | None,
        SettingInfo(
            "STALL_TIMEOUT",
            "Seconds that one step may take before the engine counts as dead.",
            default_description="120 on a GPU, 900 on a CPU",
        ),
    ] = None
    num_nodes: Annotated[
        PositiveInt32,
        SettingInfo("NUM_NODES", "The number of nodes that the model spans.", only_engine="vllm"),
    ] = 1
    node_rank: Annotated[
        int,
        Field(ge=0),
        SettingInfo("NODE_RANK", "This node's rank. Rank 0 serves the API.", only_engine="vllm"),
    ] = 0
    leader_host: Annotated[
        str | None,
        SettingInfo("LEADER_HOST", "The address of rank 0.", only_engine="vllm"),
    ] = None
    leader_port: Annotated[
        int,
        Field(ge=1, le=65534),
        SettingInfo(
            "LEADER_PORT", "The rendezvous uses this port and the next.", only_engine="vllm"
        ),
    ] = 29500
    group_secret: Annotated[
        Annotated[SecretStr, Field(min_length=16)] | None,
        SettingInfo(
            "GROUP_SECRET",
            "Authenticates the ranks to each other. Required with several nodes.",
            value_description="16 or more random characters, the same on every node",
        ),
    ] = None
    router_token_file: Annotated[
        str | None,
        SettingInfo("ROUTER_TOKEN_FILE", "Set by the operator: the token that only routers send."),
    ] = None
    engine: Annotated[EngineName, SettingInfo("ENGINE", "The engine. Each image sets its own.")] = (
        "vllm"
    )
    host: Annotated[
        str, SettingInfo("LISTEN_HOST", "The address to listen on. The images set all addresses.")
    ] = "127.0.0.1"
    port: Annotated[
        int, Field(ge=0, le=65535), SettingInfo("LISTEN_PORT", "The port; 0 takes a free one.")
    ] = container.PORT
    public_port: Annotated[
        Annotated[int, Field(ge=1, le=65535)] | None,
        SettingInfo(
            "PUBLIC_PORT", "A second port, for external traffic: the API without /metrics."
        ),
    ] = None

    # The arguments after `--`, which only the engine can validate.
    engine_args: tuple[str, ...] = ()
    # For each rank. The server sets it for an engine that shares its device with others.
    max_kv_cache_bytes: int | None = None

    @property
    def concurrency(self) -> int:
        return self.limit_worker_concurrency or {"vllm": 128, "deepspeed": 32}[self.engine]


SETTING_INFO: dict[str, SettingInfo] = {
    name: info
    for name, field in Settings.model_fields.items()
    for info in field.metadata
    if isinstance(info, SettingInfo)
}
# Never shown in an error, nor passed to an engine. A URL may hold a token.
SECRET_SETTINGS = {"api_keys", "group_secret", "moderation_url", "moderation_api_key"}


def get_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
