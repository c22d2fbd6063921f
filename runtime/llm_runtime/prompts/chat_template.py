"""A common interface to Jinja and `Conversation` templates, with capability detection.

A Jinja template does not declare what it supports, and many silently drop other content. Each
template is therefore probed once with a few small conversations, and requests are then normalized
or rejected according to the results.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from llm_core.errors import RequestError
from llm_runtime.prompts.conversation import Conversation
from llm_runtime.prompts.history_rewrites import (
    convert_orphaned_tool_results,
    convert_system_messages,
    convert_tool_messages,
    iter_fallback_rewrites,
    renumber_tool_calls,
    split_parallel_tool_calls,
)
from llm_runtime.prompts.messages import (
    UNSUPPORTED_IMAGES,
    TemplateMessage,
    append_text,
    build_unsupported_error,
    get_content_parts,
    has_images,
    merge_consecutive_messages,
)
from llm_runtime.prompts.sandbox import compile_template

type Tools = Sequence[Mapping[str, Any]]
# How a prompt ends: with a new assistant turn, after the last message, or inside that message.
type PromptEnding = Literal["generation_prompt", "closed_message", "open_message"]

_PROBE_TEXT = "probe7391"
_USER_MESSAGE = {"role": "user", "content": "Hi"}
_ASSISTANT_MESSAGE = {"role": "assistant", "content": "Hello"}
_PROBE_TEXT_PART = {"type": "text", "text": _PROBE_TEXT}
_CALL_ID = "call12345"  # Mistral's template requires 9 alphanumeric characters


def _build_probe_message(role: str) -> TemplateMessage:
    return {"role": role, "content": _PROBE_TEXT}


def _build_probe_tools(name: str) -> Tools:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def _build_tool_call_messages(name: str, result: str) -> list[TemplateMessage]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {}}}
    return [
        _USER_MESSAGE,
        {**_ASSISTANT_MESSAGE, "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": _CALL_ID},
    ]


class ChatTemplate:
    def __init__(
        self,
        name: str,
        source: str,
        render: Callable[[Mapping[str, Any]], str],
        special_tokens: Mapping[str, Any],
    ) -> None:
        self.name = name
        self.source = source
        self._render = render
        self._special_tokens = special_tokens

        # Multimodal templates often iterate over content parts, and render nothing for a string.
        self._requires_content_parts = False
        if not self._is_probe_rendered([_build_probe_message("user")]):
            self._requires_content_parts = self._is_probe_rendered(
                [{"role": "user", "content": [_PROBE_TEXT_PART]}]
            )

        self.supports_tools = self._is_probe_rendered(
            [_USER_MESSAGE], tools=_build_probe_tools(_PROBE_TEXT)
        )
        self._supports_images = self._detect_image_support()
        self._probe_system_messages()
        self._probe_tool_messages()
        self._merged_roles = set() if self._supports_non_leading_system else {"system"}
        if not (
            self._is_probe_rendered([_build_probe_message("user"), _USER_MESSAGE])
            and self._is_probe_rendered([_USER_MESSAGE, _build_probe_message("user")])
        ):
            self._merged_roles |= {"user", "assistant"}

    @classmethod
    def from_jinja(
        cls, name: str, source: str, special_tokens: Mapping[str, Any]
    ) -> "ChatTemplate":
        return cls(name, source, compile_template(source).render, special_tokens)

    @classmethod
    def from_conversation(cls, conversation: Conversation) -> "ChatTemplate":
        def render(context: Mapping[str, Any]) -> str:
            add_generation_prompt = context["add_generation_prompt"]
            return conversation.render(
                context["messages"], add_generation_prompt=add_generation_prompt
            )

        return cls(conversation.name, conversation.style_template.source, render, {})

    def render(
        self,
        messages: Sequence[TemplateMessage],
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        ending: PromptEnding = "generation_prompt",
    ) -> str:
        """Render `messages` in a form that the template accepts, or raise `RequestError`."""

        def render_form(form: Sequence[TemplateMessage]) -> str:
            if ending == "open_message":
                return self._render_open_message(form, tools, template_kwargs)
            add_generation_prompt = ending == "generation_prompt"
            return self._render_messages(form, tools, template_kwargs, add_generation_prompt)

        self._validate_messages(messages, tools, ending)
        messages = self._convert_unsupported_roles(messages)
        try:
            return render_form(messages)
        except RequestError:
            for rewritten in iter_fallback_rewrites(messages):
                with contextlib.suppress(RequestError):
                    return render_form(rewritten)
            raise

    def render_sample_conversation(self) -> str:
        """Render three ordinary turns, to expose the template's turn markers."""
        return self._try_render([_USER_MESSAGE, _ASSISTANT_MESSAGE, _USER_MESSAGE]) or ""

    def render_assistant_suffix(self) -> str:
        """Render the text that follows the content of a final assistant message."""
        messages = [_USER_MESSAGE, _build_probe_message("assistant")]
        text = self._try_render(messages, add_generation_prompt=False) or ""
        return text.partition(_PROBE_TEXT)[2]

    def _render_open_message(
        self,
        messages: Sequence[TemplateMessage],
        tools: Tools | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> str:
        """Render with a sentinel after the last message's text, and truncate at the sentinel."""
        *history, last = messages
        sentinel = str(10**19 + secrets.randbelow(10**19))
        open_message = append_text(last, f"{sentinel} ")
        rendered = self._render_messages(
            [*history, open_message], tools, template_kwargs, add_generation_prompt=False
        )
        text, found, remainder = rendered.partition(sentinel)
        if not found:
            raise RequestError(
                "continue_final_message needs a last message "
                f"whose content the chat template {self.name} renders",
                param="continue_final_message",
            )
        # A template that stripped the sentinel's space would have stripped the message's too.
        return text if remainder.startswith(" ") else text.rstrip()

    def _validate_messages(
        self, messages: Sequence[TemplateMessage], tools: Tools | None, ending: PromptEnding
    ) -> None:
        if tools and not self.supports_tools:
            raise RequestError(
                f"the chat template {self.name} does not support tools; omit them, "
                "or set CONV_TEMPLATE to a Jinja file that renders them",
                param="tools",
            )
        if not self._supports_images and any(map(has_images, messages)):
            raise build_unsupported_error(self.name, UNSUPPORTED_IMAGES)
        if ending == "open_message" and messages[-1].get("tool_calls"):
            message = "continue_final_message needs a last message without tool_calls"
            raise RequestError(message, param="continue_final_message")

    def _convert_unsupported_roles(
        self, messages: Sequence[TemplateMessage]
    ) -> Sequence[TemplateMessage]:
        """Convert what the probes showed that the template drops or rejects."""
        if self._drops_tool_use:
            messages = convert_tool_messages(messages)
        if self._drops_orphaned_results:
            messages = convert_orphaned_tool_results(messages)
        if self._drops_parallel_calls and any(
            len(message.get("tool_calls") or ()) > 1 for message in messages
        ):
            messages = split_parallel_tool_calls(renumber_tool_calls(messages))
        has_final_user = bool(messages) and messages[-1]["role"] == "user"
        keep_leading = self._supports_leading_system and (
            has_final_user or not self._system_needs_final_user
        )
        if not (keep_leading and self._supports_non_leading_system):
            messages = convert_system_messages(messages, keep_leading=keep_leading)
        return merge_consecutive_messages(messages, self._merged_roles)

    def _render_messages(
        self,
        messages: Sequence[TemplateMessage],
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        if self._requires_content_parts:
            messages = [{**message, "content": get_content_parts(message)} for message in messages]
        context = {
            **self._special_tokens,
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        if reserved_keys := context.keys() & (template_kwargs or {}):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved_keys)}, which the server sets",
                param="chat_template_kwargs",
            )
        try:
            return self._render({"documents": None, **(template_kwargs or {}), **context})
        except RequestError:
            raise
        except Exception as error:  # a template can raise any exception
            raise RequestError(
                f"the chat template {self.name} cannot render these messages: {error}",
                param="messages",
            ) from None

    def _try_render(self, messages: Sequence[TemplateMessage], **options: Any) -> str | None:
        try:
            return self._render_messages(messages, **options)
        except RequestError:
            return None

    def _is_probe_rendered(self, messages: Sequence[TemplateMessage], **options: Any) -> bool:
        return _PROBE_TEXT in (self._try_render(messages, **options) or "")

    def _is_probe_dropped(self, messages: Sequence[TemplateMessage]) -> bool:
        """Return whether rendering succeeds but omits the probe text.

        A template that raises does not count as dropping it: `render` then tries other forms.
        """
        text = self._try_render(messages, tools=_build_probe_tools("look"))
        return text is not None and _PROBE_TEXT not in text

    def _probe_system_messages(self) -> None:
        probe, system = _build_probe_message("system"), {"role": "system", "content": "Be brief."}
        turns = [_USER_MESSAGE, _ASSISTANT_MESSAGE]
        self._supports_leading_system = self._is_probe_rendered([probe, _USER_MESSAGE])
        self._supports_non_leading_system = self._is_probe_rendered(
            [*turns, probe, _USER_MESSAGE]
        ) and self._is_probe_rendered([probe, *turns, system, _USER_MESSAGE])
        # Some templates write the system message as a part of a user message.
        self._system_needs_final_user = any(map(self._is_probe_dropped, [[probe], [probe, *turns]]))

    def _probe_tool_messages(self) -> None:
        user, call_turn, result = _build_tool_call_messages("look", _PROBE_TEXT)
        _, probe_call_turn, _ = _build_tool_call_messages(_PROBE_TEXT, "done")
        calls = [*call_turn["tool_calls"], *probe_call_turn["tool_calls"]]
        self._drops_tool_use = any(
            map(self._is_probe_dropped, [[user, probe_call_turn], [user, call_turn, result]])
        )
        self._drops_parallel_calls = self._is_probe_dropped(
            [user, {**call_turn, "tool_calls": calls}]
        )
        self._drops_orphaned_results = self._is_probe_dropped([user, result])

    def _detect_image_support(self) -> bool:
        text_without_image = self._try_render([{"role": "user", "content": [_PROBE_TEXT_PART]}])
        text = self._try_render(
            [{"role": "user", "content": [{"type": "image"}, _PROBE_TEXT_PART]}]
        )
        # A text-only template prints the list of parts as a Python repr or as JSON.
        return (
            text is not None
            and text != text_without_image
            and not re.search("['\"]type['\"]", text)
        )
