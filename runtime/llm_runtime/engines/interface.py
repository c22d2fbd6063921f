"""The interface between the API layer and an engine.

An engine receives and returns token ids. The API layer handles text, stop strings, API keys,
queueing and metrics, so these behave identically on every engine.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import UNSET, Struct, UnsetType, field

from llm_core.errors import ModelError
from llm_core.model_files.fingerprint import compute_fingerprint
from llm_core.openai.tasks import Task

if TYPE_CHECKING:
    from llm_core.settings import Settings
    from llm_core.sizing.quantization import CheckpointInfo
    from llm_runtime.prompts.prompt_builder import PromptBuilder

AUDIO_SAMPLE_RATE = 16_000
# vLLM's limits, which apply to every engine.
MAX_TOP_LOGPROBS = 20
MAX_LOGPROB_TOKEN_IDS = 256


class TokenFilter(Struct, frozen=True):
    allowed_ids: list[int]  # empty allows all
    # The last token of each is masked whenever the completion ends with the others.
    banned_sequences: list[list[int]]


class SamplingOptions(Struct, frozen=True):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 disables it
    min_p: float = 0.0
    min_tokens: int = 0  # stop_token_ids are masked until this many tokens have been generated
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    stop_token_ids: tuple[int, ...] = ()  # exhaustive: an engine adds none of its own
    logprobs: int | None = None  # the number of top logprobs to return for each token
    score_prompt: bool = False
    # Unlike None, UNSET is not part of the resume digest.
    token_filter: TokenFilter | UnsetType = UNSET
    thinking_token_budget: int | UnsetType = UNSET  # reasoning is ended after this many tokens
    thinking_budget_hint: int | UnsetType = UNSET  # the same, but only where it can be enforced
    # Distinct ids that replace the top tokens in the logprobs of generated tokens.
    logprob_token_ids: list[int] | UnsetType = UNSET
    watermarking: Literal[False] | UnsetType = UNSET  # opts out of the engine's watermark, if any


class PoolingOptions(Struct, frozen=True):
    dimensions: int | None = None
    second_segment_start: int | None = None  # tokens from this index on have token type 1


class Grammar(Struct, frozen=True):
    kind: Literal["json", "regex", "grammar", "structural_tag"]  # "grammar" is EBNF or Lark
    source: str
    after_reasoning: bool = False  # enforced only after the reasoning section ends
    param: str = "response_format"  # the request field that errors name


class AdapterRef(Struct, frozen=True):
    """One version of a LoRA adapter's files."""

    name: str  # for messages; it is not part of the identity
    path: str
    fingerprint: str

    @classmethod
    def from_directory(cls, name: str, directory: Path) -> AdapterRef:
        return cls(name, str(directory), compute_fingerprint([directory]))

    @property
    def key(self) -> str:
        """The identity, which partitions the KV cache and the draft history."""
        return f"{self.path}@{self.fingerprint}"

    def verify_files(self) -> None:
        if compute_fingerprint([Path(self.path)]) != self.fingerprint:
            raise ModelError(f"the files in {self.path} have changed; try again")


class EngineRequest(Struct, tag="Request"):
    """One sequence to continue (`sampling`) or to embed or score (`pooling`).

    With no `token_ids`, it only loads `adapter`.

    The resume digest hashes this struct, including its tag and field names and those of
    `SamplingOptions`. If they change, streams cannot be resumed across versions.
    """

    token_ids: list[int]
    sampling: SamplingOptions | None = None
    pooling: PoolingOptions | None = None
    grammar: Grammar | None = None
    images: tuple[bytes, ...] = ()
    adapter: AdapterRef | None = None
    id: int = 0  # assigned on dispatch to a worker
    cache_salt: str = ""  # only requests with equal salts share cached blocks and draft history
    # Output tokens from another replica. The engine continues as if it had sampled them, and
    # returns only later ones.
    resumed_token_ids: list[int] | UnsetType = UNSET


class AudioRequest(EngineRequest, tag="AudioRequest", kw_only=True):
    """A sequence whose decoder attends to one window of audio."""

    audio: bytes  # mono 16-bit samples at AUDIO_SAMPLE_RATE


class TokenLogprobs(Struct, array_like=True):
    """A token's logprob, and the most likely or the requested (token id, logprob) pairs."""

    logprob: float
    top_logprobs: list[tuple[int, float]]
    rank: int = 0  # 1 is the most likely token; 0 if the engine did not report it


class RequestFailure(Struct):
    message: str
    is_bad_request: bool = False
    param: str | None = None


NON_FINITE_FAILURE = RequestFailure(
    "the model's activations overflowed, so its logits are not finite; "
    "serve it with DTYPE=bfloat16 or DTYPE=float32"
)


class EngineOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """The output of one step for one request."""

    id: int
    token_ids: list[int] = []
    finish_reason: Literal["stop", "length", "error"] | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # for every prompt token but the first
    prompt_tokens: int | None = None  # in the first output only; includes image tokens
    cached_tokens: int = 0
    embedding: bytes | None = None  # little-endian float32; a cross-encoder's is its logit
    failure: RequestFailure | None = None


class StepOutput(Struct, tag=True):
    outputs: list[EngineOutput]
    cache_usage: float | None = None
    drafted_count: int = 0
    accepted_count: int = 0
    has_progressed: bool = True  # false if the step only waited


class EngineConfig(Struct, tag=True):
    """The model and settings that one engine process loads."""

    settings: dict[str, Any]
    model_directory: str
    tokenizer_directory: str
    chat_template: str
    adapters: dict[str, str]  # directories by name; vLLM sizes its LoRA buffers for them
    tensor_parallel_size: int
    # The ranks of one engine each sample, so they share this. Other engines need other values:
    # with vLLM's default of 0, every replica would sample the same completions.
    seed: int = field(default_factory=lambda: secrets.randbits(31))
    preloads_adapters: bool = True  # if so, a bad one of `adapters` fails the whole load
    # Set for a repository's models. The first covers the tokenizer and adapters too.
    model_key: str = ""
    weights_key: str = ""


class EngineInfo(Struct, tag=True):
    task: Task
    device: str
    context_length: int
    vocabulary_size: int
    supports_images: bool
    can_swap: bool = False  # whether it is a `SwappingEngine`
    supports_thinking_budget: bool = False


class SwapResult(Struct, tag=True):
    error: str | None = None  # if set, the engine has no model until a later swap succeeds
    is_incompatible: bool = False  # the model may load in an engine of its own
    host_bytes: int = 0  # the host memory that loading the weights took, per rank
    tokenizer_bytes: int = 0  # the same for the tokenizer, which only one rank has


class Engine[Prepared](Protocol):
    """A loaded model, driven from one thread of its own process."""

    info: EngineInfo

    def prepare(self, request: EngineRequest) -> Prepared:
        """Preprocess a request, or raise RequestError. May run in parallel with `step`."""

    def load_adapter(self, adapter: AdapterRef) -> None:
        """Ensure that `adapter` is loaded, or raise ModelError. Precedes `add` for its request."""

    def add(self, prepared: Prepared) -> None: ...

    def abort(self, request_id: int) -> None:
        """Abort a request, which may have finished already."""

    def has_work(self) -> bool: ...

    def step(self) -> StepOutput: ...


class SwappingEngine(Protocol):
    """An engine that can replace its model with another that has the same engine key."""

    def swap_model(self, engine_config: EngineConfig, *, keep_weights: bool) -> SwapResult:
        """Replace the model, which has no requests. `keep_weights` keeps it in host memory."""

    def drop_weights(self, weights_key: str) -> None:
        """Free an inactive model's host memory."""

    def drop_tokenizer(self, model_key: str) -> None:
        """Free a model's tokenizer, as soon as the model is inactive."""


class ToolCallDelta(Struct):
    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class ParsedOutput(Struct):
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)

    def extend(self, other: ParsedOutput) -> None:
        self.content += other.content
        self.reasoning += other.reasoning
        self.tool_calls += other.tool_calls


class OutputParser(Protocol):
    """Incrementally splits one completion into content, reasoning and tool calls."""

    grammar: Grammar | None  # replaces the request's own
    needs_special_tokens: bool

    def feed(self, text: str, token_ids: list[int], *, is_last: bool) -> ParsedOutput: ...


class OutputParserFactory(Protocol):
    """Creates parsers for one model family's reasoning and tool call formats."""

    supports_tool_calls: bool

    def create_parser(
        self, body: Mapping[str, Any], prompt: Sequence[int], grammar: Grammar | None
    ) -> OutputParser | None:
        """Create the parser for one choice of a chat request. Returns None for plain text."""


class EnginePackage(Protocol):
    """The top level of an engine's package."""

    def validate_settings(self, settings: Settings) -> None:
        """Reject settings that this engine does not support, before any process starts."""

    def validate_model(self, settings: Settings, model: CheckpointInfo) -> None:
        """Reject a model that this engine cannot serve with `settings`."""

    def import_engine(self) -> Callable[[EngineConfig], Engine[Any]]:
        """Run the slow imports in the engine process, and return the function that loads a model.

        The server builds the `EngineConfig` in the meantime.
        """

    def get_engine_key(self, engine_config: EngineConfig) -> str:
        """Return a value that is equal for models that can take turns in one engine."""

    def create_parser_factory(
        self, settings: Settings, prompt_builder: PromptBuilder
    ) -> OutputParserFactory | None:
        """Create the model's parser factory, if it needs one. Runs in the server process."""
