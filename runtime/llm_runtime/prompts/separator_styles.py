"""The Jinja template of each `SeparatorStyle`."""

from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import cached_property


class SeparatorStyle(IntEnum):
    """FastChat's styles under the same names and numbers, then `PLAIN`."""

    ADD_COLON_SINGLE = auto()
    ADD_COLON_TWO = auto()
    ADD_COLON_SPACE_SINGLE = auto()
    NO_COLON_SINGLE = auto()
    NO_COLON_TWO = auto()
    ADD_NEW_LINE_SINGLE = auto()
    LLAMA2 = auto()
    LLAMA3 = auto()
    CHATGLM = auto()
    CHATML = auto()
    CHATINTERN = auto()
    DOLLY = auto()
    RWKV = auto()
    PHOENIX = auto()
    ROBIN = auto()
    FALCON_CHAT = auto()
    CHATGLM3 = auto()
    DEEPSEEK_CHAT = auto()
    METAMATH = auto()
    YUAN2 = auto()
    GEMMA = auto()
    CLLM = auto()
    DEFAULT = auto()
    PLAIN = auto()


@dataclass(frozen=True)
class StyleTemplate:
    """The parts of a prompt, each a Jinja expression.

    Every part can use the template's `name`, `roles`, `sep`, `sep2` and `system_message`, and
    `system`, which is that message formatted with `system_template`. A turn can also use `text`,
    the `role` label, `user` (true in a user turn) and `end` (`sep` in a user turn, otherwise
    `sep2`).
    """

    preamble: str
    turn: str
    generation_prompt: str  # starts the assistant's turn
    # A system message after the first turn. Only styles that end all turns identically support
    # one; the others require alternating user and assistant turns.
    system_turn: str | None = None

    @property
    def requires_alternating_roles(self) -> bool:
        return self.system_turn is None

    @cached_property
    def source(self) -> str:
        turn = f"({self.turn})"
        if self.system_turn:
            turn = f"({self.system_turn}) if speaker == 'system' else {turn}"
        return "\n".join(
            [
                "{{- " + self.preamble + " -}}",
                "{% for speaker, role, text in turns %}",
                "{% set user = speaker == 'user' %}",
                "{% set end = sep if user else sep2 %}",
                "{{- " + turn + " -}}",
                "{% endfor %}",
                "{% if add_generation_prompt %}",
                "{% set role = roles[1] %}",
                "{{- " + self.generation_prompt + " -}}",
                "{% endif %}",
            ]
        )


_OPTIONAL_SYSTEM_PREAMBLE = "system ~ sep if system"
_COLON_STYLE = StyleTemplate("system ~ sep", "role ~ ': ' ~ text ~ sep", "role ~ ':'")
_COLON_TWO_STYLE = replace(_COLON_STYLE, turn="role ~ ': ' ~ text ~ end")
_LLAMA3_HEADER = r"'<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n'"

STYLE_TEMPLATES = {
    SeparatorStyle.ADD_COLON_SINGLE: _COLON_STYLE,
    SeparatorStyle.ADD_COLON_TWO: _COLON_TWO_STYLE,
    SeparatorStyle.ADD_COLON_SPACE_SINGLE: replace(_COLON_STYLE, generation_prompt="role ~ ': '"),
    SeparatorStyle.NO_COLON_SINGLE: StyleTemplate("system", "role ~ text ~ sep", "role"),
    SeparatorStyle.NO_COLON_TWO: StyleTemplate("system", "role ~ text ~ end", "role"),
    SeparatorStyle.ADD_NEW_LINE_SINGLE: StyleTemplate(
        _OPTIONAL_SYSTEM_PREAMBLE, r"role ~ '\n' ~ text ~ sep", r"role ~ '\n'"
    ),
    SeparatorStyle.LLAMA2: StyleTemplate(
        preamble="system if system_message else '[INST] '",
        turn="text ~ ' ' if loop.first and user else role ~ ' ' ~ text ~ end",
        generation_prompt="role",
    ),
    SeparatorStyle.LLAMA3: StyleTemplate(
        preamble="'<|begin_of_text|>' ~ (system if system_message)",
        turn=_LLAMA3_HEADER + " ~ text.strip() ~ '<|eot_id|>'",
        generation_prompt=_LLAMA3_HEADER,
        system_turn="text",
    ),
    SeparatorStyle.CHATGLM: StyleTemplate(
        preamble=_OPTIONAL_SYSTEM_PREAMBLE,
        # ChatGLM2 numbers rounds from 1, and only the template's name identifies it.
        turn="('[Round ' ~ (loop.index0 // 2 + (name == 'chatglm2')) ~ ']' ~ sep if user)"
        " ~ role ~ '：' ~ text ~ sep",
        generation_prompt="role ~ '：'",
    ),
    SeparatorStyle.CHATML: StyleTemplate(
        preamble=r"system ~ sep ~ '\n' if system",
        turn=r"role ~ '\n' ~ text ~ sep ~ '\n'",
        generation_prompt=r"role ~ '\n'",
        system_turn=r"text ~ sep ~ '\n'",
    ),
    SeparatorStyle.CHATINTERN: StyleTemplate(
        "system", r"('<s>' if user) ~ role ~ ':' ~ text ~ end ~ '\n'", "role ~ ':'"
    ),
    SeparatorStyle.DOLLY: StyleTemplate(
        "system", r"role ~ ':\n' ~ text ~ end ~ ('\n\n' if not user)", r"role ~ ':\n'"
    ),
    SeparatorStyle.RWKV: StyleTemplate(
        preamble="system",
        # A blank line ends the turn, so the text must not contain one.
        turn=r"role ~ ': ' ~ text.replace('\r\n', '\n').replace('\n\n', '\n') ~ '\n\n'",
        generation_prompt="role ~ ':'",
    ),
    SeparatorStyle.PHOENIX: StyleTemplate(
        "system", "role ~ ': <s>' ~ text ~ '</s>'", "role ~ ': <s>'"
    ),
    SeparatorStyle.ROBIN: StyleTemplate(
        "system ~ sep", r"role ~ ':\n' ~ text ~ sep", r"role ~ ':\n'"
    ),
    SeparatorStyle.FALCON_CHAT: replace(_COLON_STYLE, preamble="system ~ sep if system_message"),
    SeparatorStyle.CHATGLM3: StyleTemplate(
        "system if system_message", r"role ~ '\n' ~ text", "role", system_turn="text"
    ),
    SeparatorStyle.DEEPSEEK_CHAT: replace(_COLON_TWO_STYLE, preamble="system"),
    SeparatorStyle.METAMATH: StyleTemplate(
        preamble=_OPTIONAL_SYSTEM_PREAMBLE,
        turn=r"role ~ (':\n' ~ text ~ sep if user else ': ' ~ sep2 ~ text)",
        generation_prompt="role ~ ': ' ~ sep2",
    ),
    SeparatorStyle.YUAN2: StyleTemplate(
        "system ~ sep2 if system_message", "text ~ ('<n>' if not loop.last)", "sep"
    ),
    # Gemma has no system role: that text starts the first user turn.
    SeparatorStyle.GEMMA: StyleTemplate(
        preamble=r"'<bos><start_of_turn>' ~ roles[0] ~ '\n' ~ (system ~ '\n\n' if system)"
        " ~ (sep if not turns or turns[0].speaker != 'user')",
        turn=r"('<start_of_turn>' ~ role ~ '\n' if not (loop.first and user)) ~ text ~ sep",
        generation_prompt=r"'<start_of_turn>' ~ role ~ '\n'",
    ),
    SeparatorStyle.CLLM: _COLON_TWO_STYLE,
    SeparatorStyle.DEFAULT: StyleTemplate(
        r"system ~ '\n'", r"role ~ ': ' ~ text ~ '\n'", "role ~ ':'"
    ),
    SeparatorStyle.PLAIN: StyleTemplate(
        preamble="system ~ (sep if turns) if system",
        turn="text ~ (sep if not loop.last)",
        generation_prompt="''",
        system_turn="text ~ (sep if not loop.last)",
    ),
}
