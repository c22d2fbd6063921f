"""The types of request bodies. A null field takes its default.

Undeclared fields are ignored, unless `unsupported_fields` rejects them.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from llm_core.contracts.stream_resume import ResumeState
from llm_core.openai.protocol import ImagePart, TextPart
from llm_runtime.engines.interface import MAX_LOGPROB_TOKEN_IDS, MAX_TOP_LOGPROBS
from llm_runtime.model.sampling_defaults import (
    MinP,
    Penalty,
    RepetitionPenalty,
    Temperature,
    TopK,
    TopP,
)

MAX_SEQUENCES = 2048
RAW_NULL = Raw(b"null")

TopLogprobCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
CacheSalt = Annotated[str, Meta(min_length=1, max_length=1024)]
LogitBias = Annotated[float, Meta(ge=-100, le=100)]
GrammarSource = Annotated[str, Meta(min_length=1, max_length=2**20)]
GuidedChoices = Annotated[list[str], Meta(min_length=1, max_length=10_000)]
TruncationLimit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 means the context length
# Clients send -1, 0, "inf" or a huge number for no limit. Only a float holds all of those.
MaxTokens = Annotated[float, Meta(ge=-(2**31))]
LengthPenalty = Annotated[float, Meta(ge=-10, le=10)]
ThinkingBudget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 is no limit
BadWords = Annotated[list[Annotated[str, Meta(min_length=1, max_length=256)]], Meta(max_length=64)]
PromptInput = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    progress: bool | None = None
    resume: ResumeState | None = None


class JsonSchema(Struct):
    schema: Raw = RAW_NULL


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    # A structural tag has either `format`, or its older `structures` and `triggers`.
    format: Raw = RAW_NULL
    structures: Raw = RAW_NULL
    triggers: Raw = RAW_NULL


class StructuredOutputs(Struct):
    json: Raw = RAW_NULL
    json_object: bool | None = None
    regex: GrammarSource | None = None
    choice: GuidedChoices | None = None
    grammar: GrammarSource | None = None
    structural_tag: GrammarSource | None = None
    disable_additional_properties: bool | None = None  # xgrammar's default, so it has no effect
    whitespace_pattern: str | None = None  # vLLM passes it to no backend, so it has no effect


class RepetitionDetection(Struct):
    max_pattern_size: Annotated[int, Meta(ge=0, le=1024)] = 0  # 0 disables detection
    min_pattern_size: Annotated[int, Meta(ge=0, le=1024)] = 0
    min_count: Int64 = 0


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: MinP | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[Int64], Meta(max_length=64)] | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    seed: Int64 | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[Int64, LogitBias], Meta(max_length=1024)] | None = None
    allowed_token_ids: Annotated[list[Int64], Meta(max_length=1024)] | None = None
    bad_words: BadWords | None = None
    truncate_prompt_tokens: TruncationLimit | None = None
    truncation_side: Literal["left", "right"] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # The names that vLLM had for the members of `structured_outputs`. Clients still send them.
    guided_json: Raw = RAW_NULL
    guided_regex: GrammarSource | None = None
    guided_choice: GuidedChoices | None = None
    guided_grammar: GrammarSource | None = None
    structural_tag: GrammarSource | None = None
    cache_salt: CacheSalt | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    thinking_token_budget: ThinkingBudget | None = None
    thinking_budget_hint: ThinkingBudget | None = None
    use_beam_search: bool | None = None
    length_penalty: LengthPenalty | None = None
    watermarking: bool | None = None
    logprob_token_ids: Annotated[list[Int64], Meta(max_length=MAX_LOGPROB_TOKEN_IDS)] | None = None
    repetition_detection: RepetitionDetection | None = None
    prompt_logprobs: TopLogprobCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @property
    def returns_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not None and not self.stream


class RefusalPart(Struct, tag="refusal"):
    text: str = field(name="refusal")


# Clients replay the parts that other APIs gave them in the same conversation.
class InputTextPart(TextPart, tag="input_text"):
    pass


class OutputTextPart(TextPart, tag="output_text"):
    pass


class ReasoningPart(Struct, tag="reasoning"):
    reasoning: str | None = None
    thinking: str | None = None
    text: str | None = None


class ThinkingPart(ReasoningPart, tag="thinking"):
    pass


class RedactedThinkingPart(ReasoningPart, tag="redacted_thinking"):
    pass


ContentPart = (
    str
    | TextPart
    | InputTextPart
    | OutputTextPart
    | RefusalPart
    | ImagePart
    | ReasoningPart
    | ThinkingPart
    | RedactedThinkingPart
)


class StoredFunctionCall(Struct):
    name: str
    arguments: Raw = RAW_NULL  # JSON text, or the object that a client has parsed from it


class ChatToolCall(Struct):
    function: StoredFunctionCall
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    function_call: StoredFunctionCall | None = None  # the deprecated form of `tool_calls`
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class FunctionName(Struct):
    name: Annotated[str, Meta(min_length=1)]


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1)]


# Free-form JSON stays `Raw` until its size has been checked.
class ChatCompletionRequest(GenerationRequest, kw_only=True):
    messages: ChatMessages
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobCount | None = None
    tools: Raw = RAW_NULL
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Meta(max_length=16)] | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: Raw = RAW_NULL
    documents: Raw = RAW_NULL
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    echo: bool | None = None
    modalities: list[Literal["text"]] | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: PromptInput
    max_tokens: MaxTokens | None = None
    logprobs: TopLogprobCount | None = None
    echo: bool | None = None
    best_of: Int64 | None = None
    suffix: str | None = None


class EmbeddingRequest(Struct):
    input: PromptInput
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: TruncationLimit | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: CacheSalt | None = None


class TokenizeRequest(Struct):
    prompt: str | None = None
    messages: ChatMessages | None = None
    model: str | None = None
    add_special_tokens: bool | None = None
    tools: Raw = RAW_NULL
    reasoning_effort: Annotated[str, Meta(max_length=16)] | None = None
    chat_template_kwargs: Raw = RAW_NULL
    documents: Raw = RAW_NULL
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[Int64]
    model: str | None = None


JsonObject = dict[str, Any]
