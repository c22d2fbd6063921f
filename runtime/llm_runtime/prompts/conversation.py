"""FastChat-compatible chat templates, defined by role labels and separators."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Self

from llm_core.errors import SettingError
from llm_runtime.prompts.messages import (
    UNSUPPORTED_IMAGES,
    UNSUPPORTED_NON_LEADING_SYSTEM,
    UNSUPPORTED_TOOL_CALLS,
    TemplateMessage,
    build_unsupported_error,
    get_content_parts,
    has_images,
    has_non_leading_system_message,
    merge_consecutive_messages,
)
from llm_runtime.prompts.sandbox import compile_template
from llm_runtime.prompts.separator_styles import STYLE_TEMPLATES, SeparatorStyle, StyleTemplate

_SPEAKERS = ("user", "assistant")


class _Turn(NamedTuple):
    speaker: str
    role: str
    text: str


@dataclass
class Conversation:
    """A chat template.

    The fields up to `max_image_size_mb` have FastChat's names, order and defaults.
    """

    name: str
    system_template: str = "{system_message}"
    system_message: str = ""
    system_message_vision: str = ""  # ignored: these templates do not support images
    roles: Sequence[str] = ("USER", "ASSISTANT")
    messages: Sequence[Sequence[Any]] = ()  # (role, text) turns that precede the request's
    offset: int = 0  # the number of example turns in `messages`
    sep_style: SeparatorStyle = SeparatorStyle.ADD_COLON_SINGLE
    sep: str = "\n"
    sep2: str | None = None
    stop_str: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    max_image_size_mb: float | None = None  # ignored, like `system_message_vision`
    _: KW_ONLY
    # Replaces `system_template` when there is no system message.
    empty_system: str | None = None
    # By message role, the markers that are inserted as token ids instead of being tokenized.
    id_markers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.roles) < len(_SPEAKERS):
            raise SettingError(
                f"the template {self.name} has roles={self.roles!r}; "
                "it needs two roles: user and assistant"
            )
        try:
            self.system_template.format(system_message="")
        except (LookupError, ValueError):
            raise SettingError(
                f"the system_template of {self.name} may contain only the field "
                "{system_message}; escape other braces by doubling them"
            ) from None

    @property
    def style_template(self) -> StyleTemplate:
        return STYLE_TEMPLATES[self.sep_style]

    @property
    def stop_strings(self) -> tuple[str, ...]:
        stops = [self.stop_str] if isinstance(self.stop_str, str) else self.stop_str or ()
        return tuple(filter(None, stops))

    def render(
        self, messages: Sequence[TemplateMessage], *, add_generation_prompt: bool = True
    ) -> str:
        """Render OpenAI-style `messages`, by default followed by the generation prompt."""
        messages = [self._convert_to_text_message(message) for message in messages]
        if self.style_template.requires_alternating_roles:
            if has_non_leading_system_message(messages):
                raise build_unsupported_error(self.name, UNSUPPORTED_NON_LEADING_SYSTEM)
            messages = merge_consecutive_messages(messages, ("system", *_SPEAKERS))
        system_message = self.system_message
        if messages and messages[0]["role"] == "system":
            system_message, messages = messages[0]["content"], messages[1:]
        turns = [*self._get_stored_turns(), *map(self._build_turn, messages)]
        return self._render_turns(system_message, turns, add_generation_prompt)

    # Adapters written for FastChat use the five methods below.

    def copy(self) -> Self:
        return replace(self, messages=[list(turn) for turn in self.messages])

    def set_system_message(self, system_message: str) -> None:
        self.system_message = system_message

    def append_message(self, role: str, message: str | None) -> None:
        self.messages = [*self.messages, [role, message]]

    def update_last_message(self, message: str) -> None:
        self.messages = [*self.messages[:-1], [self.messages[-1][0], message]]

    def get_prompt(self) -> str:
        """Render `self.messages`. A last message of None adds the generation prompt."""
        add_generation_prompt = bool(self.messages) and self.messages[-1][1] is None
        return self._render_turns(
            self.system_message, self._get_stored_turns(), add_generation_prompt
        )

    def _convert_to_text_message(self, message: TemplateMessage) -> TemplateMessage:
        role = "system" if message["role"] == "developer" else message["role"]
        if has_images(message):
            raise build_unsupported_error(self.name, UNSUPPORTED_IMAGES)
        if message.get("tool_calls"):
            raise build_unsupported_error(self.name, UNSUPPORTED_TOOL_CALLS)
        if role not in ("system", *_SPEAKERS):
            if self.sep_style is not SeparatorStyle.PLAIN:
                raise build_unsupported_error(
                    self.name, f"{role} messages; use system, user or assistant"
                )
            role = "user"
        return {
            "role": role,
            "content": "\n".join(part["text"] for part in get_content_parts(message)),
        }

    def _get_stored_turns(self) -> list[_Turn]:
        return [
            _Turn(_SPEAKERS[index % 2], role, text)
            for index, (role, text) in enumerate(self.messages)
            if text is not None
        ]

    def _build_turn(self, message: TemplateMessage) -> _Turn:
        speaker, text = message["role"], message["content"]
        if speaker == "system":
            return _Turn(speaker, "", self._format_system_message(text))
        return _Turn(speaker, self.roles[_SPEAKERS.index(speaker)], text)

    def _format_system_message(self, message: str) -> str:
        if not message and self.empty_system is not None:
            return self.empty_system
        return self.system_template.format(system_message=message)

    def _render_turns(
        self, system_message: str, turns: Sequence[_Turn], add_generation_prompt: bool
    ) -> str:
        return compile_template(self.style_template.source).render(
            name=self.name,
            roles=self.roles,
            sep=self.sep,
            sep2=self.sep if self.sep2 is None else self.sep2,
            system=self._format_system_message(system_message),
            system_message=system_message,
            turns=turns,
            add_generation_prompt=add_generation_prompt,
        )
