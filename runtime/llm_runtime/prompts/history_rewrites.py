"""Rewrites a client's conversation for templates that restrict roles, their order or tool calls.

Clients store a conversation in one form for every model, and replay it on each turn.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from llm_runtime.prompts.messages import (
    TemplateMessage,
    append_text,
    get_content_parts,
    merge_consecutive_messages,
)

type Messages = Sequence[TemplateMessage]


def convert_system_messages(messages: Messages, *, keep_leading: bool) -> Messages:
    """Give system messages the user role, except for the first ones if `keep_leading`."""
    leading_count = _count_leading_system_messages(messages) if keep_leading else 0
    return [
        {**message, "role": "user"}
        if message["role"] == "system" and index >= leading_count
        else message
        for index, message in enumerate(messages)
    ]


def convert_tool_messages(messages: Messages) -> Messages:
    """Write tool calls as assistant text, and their results as user messages."""
    return list(map(_convert_tool_message, messages))


def convert_orphaned_tool_results(messages: Messages) -> Messages:
    """Write results that follow no call, as in a truncated history, as user messages."""
    rewritten, follows_call = [], False
    for message in messages:
        if message["role"] != "tool":
            follows_call = bool(message.get("tool_calls"))
        rewritten.append(message if follows_call else _convert_tool_message(message))
    return rewritten


def _convert_tool_message(message: TemplateMessage) -> TemplateMessage:
    if message["role"] == "tool":
        content, label = message.get("content") or "", "Tool result:\n"
        if isinstance(content, str):
            return {"role": "user", "content": label + content}
        return {"role": "user", "content": [{"type": "text", "text": label}, *content]}
    if not (calls := message.get("tool_calls")):
        return message
    lines = [f"Tool call: {json.dumps(call['function'], ensure_ascii=False)}" for call in calls]
    text_message = {key: value for key, value in message.items() if key != "tool_calls"}
    separator = "\n" if any(part.get("text") for part in get_content_parts(message)) else ""
    return append_text(text_message, separator + "\n".join(lines))


def renumber_tool_calls(messages: Messages) -> Messages:
    """Give calls and results nine-character alphanumeric ids, as Mistral's templates require."""
    new_ids = (f"call{number:05}" for number in count())
    pending_ids: dict[str, deque[str]] = {}  # of the latest calls, by the client's id
    rewritten: list[TemplateMessage] = []
    for message in messages:
        if message.get("tool_calls"):
            pending_ids, calls = {}, []
            for call, new_id in zip(message["tool_calls"], new_ids, strict=False):
                pending_ids.setdefault(call.get("id", ""), deque()).append(new_id)
                calls.append({**call, "id": new_id})
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            matching_ids = pending_ids.get(message.get("tool_call_id", ""))
            new_id = matching_ids.popleft() if matching_ids else next(new_ids)
            message = {**message, "tool_call_id": new_id}
        rewritten.append(message)
    return rewritten


def split_parallel_tool_calls(messages: Messages) -> Messages:
    """Give each call a turn of its own, followed by its result, as Llama 3 and gpt-oss need.

    Requires the unique ids of `renumber_tool_calls`.
    """
    results = {
        message["tool_call_id"]: message for message in messages if message["role"] == "tool"
    }
    rewritten: list[TemplateMessage] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                turn = {"role": "assistant", "content": ""} if index else message
                rewritten.append({**turn, "tool_calls": [call]})
                if call["id"] in results:
                    rewritten.append(results.pop(call["id"]))
        elif message["role"] != "tool" or message["tool_call_id"] in results:
            rewritten.append(message)
    return rewritten


def _alternate_roles(messages: Messages) -> Messages:
    """Merge turns and insert empty ones, so that user and assistant alternate around tool use."""
    messages = merge_consecutive_messages(messages, ("system", "user", "assistant"))
    leading_count = _count_leading_system_messages(messages)
    rewritten, expected_role = list(messages[:leading_count]), "user"
    for message in messages[leading_count:]:
        role = "user" if message["role"] == "user" else "assistant"
        if role != expected_role:
            rewritten.append({"role": expected_role, "content": ""})
        rewritten.append(message)
        is_tool_use = message["role"] == "tool" or message.get("tool_calls")
        expected_role = "assistant" if role == "user" or is_tool_use else "user"
    if len(rewritten) == leading_count:
        rewritten.append({"role": "user", "content": ""})
    return rewritten


def _convert_to_plain_turns(messages: Messages) -> Messages:
    return convert_tool_messages(convert_system_messages(messages, keep_leading=True))


def _count_leading_system_messages(messages: Messages) -> int:
    other_indices = (index for index, message in enumerate(messages) if message["role"] != "system")
    return next(other_indices, len(messages))


# From the least to the most intrusive.
_FALLBACK_PIPELINES: tuple[tuple[Callable[[Messages], Messages], ...], ...] = (
    (renumber_tool_calls,),
    (renumber_tool_calls, _alternate_roles),
    (renumber_tool_calls, split_parallel_tool_calls),
    (renumber_tool_calls, split_parallel_tool_calls, _alternate_roles),
    (_convert_to_plain_turns, _alternate_roles),
)


def iter_fallback_rewrites(messages: Messages) -> Iterator[Messages]:
    """Yield the distinct forms of `messages` to try after a template has rejected them."""
    seen = [messages]
    for pipeline in _FALLBACK_PIPELINES:
        rewritten = messages
        for rewrite in pipeline:
            rewritten = rewrite(rewritten)
        if rewritten not in seen:
            seen.append(rewritten)
            yield rewritten
