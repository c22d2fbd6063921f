"""The values that a provider's generator yields."""

from typing import Any

from msgspec import Struct, field


class ToolCall(Struct):
    """A tool call, or a further fragment of its arguments. `index` is 0-based within a choice."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra_content: Any = None  # signed reasoning, which the provider needs back with the result


class Delta(Struct, kw_only=True):
    """An incremental update to one choice."""

    index: int = 0
    content: str = ""
    reasoning: str = ""
    refusal: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    finish_reason: str | None = None


class Usage(Struct):
    """Cumulative token counts. The last one yielded is reported."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None = None  # included in prompt_tokens
    reasoning_tokens: int | None = None  # included in completion_tokens


ProviderOutput = str | Delta | Usage
