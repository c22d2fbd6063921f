"""Renders a chat request's messages as a prompt."""

from typing import NamedTuple

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_runtime.api.chat_messages import convert_message, estimate_message_length
from llm_runtime.api.protocol import (
    ChatCompletionRequest,
    JsonObject,
    NamedTool,
    TokenizeRequest,
)
from llm_runtime.api.validation import (
    parse_free_form_json,
)
from llm_runtime.model.served_model import ServedModel
from llm_runtime.prompts.chat_template import PromptEnding
from llm_runtime.prompts.prompt_builder import RenderedPrompt


class RenderedChat(NamedTuple):
    prompt: RenderedPrompt
    image_urls: list[str]
    tools: list[JsonObject]
    template_kwargs: JsonObject


def render_chat(model: ServedModel, body: ChatCompletionRequest | TokenizeRequest) -> RenderedChat:
    request_messages = body.messages or []
    model.validate_text_length(sum(map(estimate_message_length, request_messages)), "messages")
    tools = parse_free_form_json(body.tools, list[JsonObject] | None, "tools") or []
    if tools:  # validate their structure, but pass them to the template unchanged
        parse_json(body.tools, list[NamedTool], "tools")
    kwargs = parse_free_form_json(
        body.chat_template_kwargs, JsonObject | None, "chat_template_kwargs"
    )
    template_kwargs = kwargs or {}
    if body.reasoning_effort:
        enable_thinking = body.reasoning_effort != "none"
        reasoning_kwargs = {
            "reasoning_effort": body.reasoning_effort,
            "enable_thinking": enable_thinking,
        }
        template_kwargs = reasoning_kwargs | template_kwargs
    if documents := parse_free_form_json(body.documents, list[JsonObject] | None, "documents"):
        if "documents" not in model.prompt_builder.template_source:
            raise RequestError(
                f"the chat template {model.prompt_builder.template_name} does not render "
                "documents; put them in a message",
                param="documents",
            )
        template_kwargs = template_kwargs | {"documents": documents}
    if isinstance(body, ChatCompletionRequest) and body.tool_choice == "none":
        tools = []

    image_urls: list[str] = []
    messages = [convert_message(message, image_urls) for message in request_messages]
    if image_urls and not model.engine_info.supports_images:
        if model.files.settings.engine == "deepspeed":
            raise RequestError("images need the angel-vllm image", param="messages")
        raise RequestError(f"{model.files.name} does not support image input", param="messages")
    prompt = model.prompt_builder.build_chat_prompt(
        messages,
        tools=tools or None,
        template_kwargs=template_kwargs,
        ending=_get_prompt_ending(body),
        add_special_tokens=bool(body.add_special_tokens),
    )
    return RenderedChat(prompt, image_urls, tools, template_kwargs)


def _get_prompt_ending(body: ChatCompletionRequest | TokenizeRequest) -> PromptEnding:
    if not body.continue_final_message:
        return "closed_message" if body.add_generation_prompt is False else "generation_prompt"
    if body.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise RequestError(message, param="continue_final_message")
    return "open_message"
