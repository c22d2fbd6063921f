"""Builds the chat request that both protocols translate to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Raw, Struct

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_core.openai.protocol import ImagePart, TextPart, encode_json
from llm_core.translation.signed_reasoning import decode_signed_reasoning

JsonObject = dict[str, Any]
ContentPart = TextPart | ImagePart
Role = Literal["system", "user", "assistant", "tool"]

# Chat and vLLM fields that neither protocol defines. The chat route applies or rejects them.
_EXTENSION_FIELDS = (
    *("allowed_token_ids", "bad_words", "cache_salt", "chat_template", "chat_template_kwargs"),
    *("frequency_penalty", "ignore_eos", "include_reasoning", "include_stop_str_in_output"),
    *("kv_transfer_params", "logit_bias", "media_io_kwargs", "min_p", "min_tokens"),
    *("mm_processor_kwargs", "presence_penalty", "reasoning_effort", "repetition_penalty"),
    *("response_format", "seed", "skip_special_tokens", "stop", "stop_token_ids"),
    *("structured_outputs", "thinking_token_budget", "top_k", "truncate_prompt_tokens"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "vllm_xargs"),
    *("add_generation_prompt", "add_special_tokens", "continue_final_message", "documents"),
    *("logits_processors", "max_completion_tokens", "max_tokens", "repetition_detection"),
    *("structural_tag", "truncation_side", "use_beam_search", "watermarking"),
    *("length_penalty", "spaces_between_special_tokens"),
)
_UNSET_VALUES = (b"null", b"false", b"0", b'""', b"[]", b"{}")


class _Message(Struct):
    role: Role
    parts: list[ContentPart] = []
    reasoning: list[str] = []
    tool_calls: list[JsonObject] = []
    tool_call_id: str | None = None


class Conversation:
    """Collects a protocol's items or blocks into chat messages."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._tool_images: list[ContentPart] = []
        self._calls_by_id: dict[str, JsonObject] = {}

    @property
    def ends_with_assistant_text(self) -> bool:
        return any(
            message.role == "assistant" and message.parts and not message.tool_calls
            for message in self._messages[-1:]
        )

    def add_content(self, role: Role, parts: Sequence[ContentPart]) -> None:
        if parts:
            self._get_open_message(role).parts += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._get_open_message("assistant").reasoning.append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._get_open_message("assistant").tool_calls.append(call)
        self._calls_by_id[call_id] = call

    def add_signed_reasoning(self, value: str) -> None:
        """Restore the `extra_content` of the preceding call that `value` names, if any."""
        for call_id, extra_content in decode_signed_reasoning(value).items():
            if call := self._calls_by_id.get(call_id):
                call["extra_content"] = extra_content

    def add_tool_result(self, call_id: str, parts: Sequence[ContentPart]) -> None:
        """Add a result. Tool messages hold only text, so its images follow in a user message."""
        texts: list[ContentPart] = [part for part in parts if isinstance(part, TextPart)]
        self._tool_images += [part for part in parts if isinstance(part, ImagePart)]
        self._messages.append(_Message("tool", texts, tool_call_id=call_id))

    def build_messages(self, param: str) -> list[JsonObject]:
        self._flush_tool_images()
        if not self._messages:
            raise RequestError(f"{param} is empty", param=param)
        return [_format_message(message) for message in self._messages]

    def _get_open_message(self, role: Role) -> _Message:
        """Return the last message if it has `role`, or else a new one."""
        self._flush_tool_images()
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]

    def _flush_tool_images(self) -> None:
        if self._tool_images:
            self._messages.append(_Message("user", self._tool_images))
            self._tool_images = []


def _format_message(message: _Message) -> JsonObject:
    texts = [part.text for part in message.parts if isinstance(part, TextPart)]
    content = "\n".join(texts) if len(texts) == len(message.parts) else message.parts
    return {
        "role": message.role,
        "content": None if message.tool_calls and not content else content,
        **omit_none(
            reasoning_content="\n".join(message.reasoning) or None,
            tool_calls=message.tool_calls or None,
            tool_call_id=message.tool_call_id,
        ),
    }


def omit_none(**fields: object) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def build_function_tool(
    name: str, descriptions: Iterable[str | None], parameters: object, *, strict: bool | None = None
) -> JsonObject:
    function = omit_none(
        name=name,
        description="\n\n".join(filter(None, descriptions)) or None,
        parameters=parameters or {"type": "object", "properties": {}},
        strict=strict or None,
    )
    return {"type": "function", "function": function}


def build_tool_fields(
    tools: list[JsonObject], choice: str | JsonObject, *, allows_parallel_calls: bool
) -> JsonObject:
    """Return the chat fields for tools. Defaults are omitted, since some providers reject them."""
    if not tools:
        if choice not in ("auto", "none"):
            raise RequestError("tool_choice requires a tool, but tools is empty", param="tools")
        return {}
    return omit_none(
        tools=tools,
        tool_choice=None if choice == "auto" else choice,
        parallel_tool_calls=None if allows_parallel_calls else False,
    )


def build_named_tool_choice(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def read_extension_fields(data: bytes, unsupported_fields: Mapping[str, str]) -> JsonObject:
    """Return the fields of the body `data` that the chat request takes unchanged.

    Raises RequestError if it sets one of `unsupported_fields`, whose values are recommendations.
    """
    fields = parse_json(data, dict[str, Raw])
    for name, recommendation in unsupported_fields.items():
        if name in fields and bytes(fields[name]) not in _UNSET_VALUES:
            raise RequestError(f"{name} is not supported; {recommendation}", param=name)
    if bytes(fields.get("n", b"1")) not in (b"1", b"null"):
        raise RequestError("n is not supported; use /v1/chat/completions", param="n")
    return {name: fields[name] for name in _EXTENSION_FIELDS if name in fields}


def encode_chat_request(fields: JsonObject, *, is_stream: bool) -> bytes:
    stream_fields = {"stream": True, "stream_options": {"include_usage": True}}
    return encode_json(fields | stream_fields if is_stream else fields)
