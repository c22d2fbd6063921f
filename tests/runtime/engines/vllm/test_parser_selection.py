"""The choice of vLLM's tool-call and reasoning parsers."""

import pytest
from vllm.parser.parser_manager import ParserManager

from llm_runtime.engines.vllm import parser_selection


def test_every_parser_exists():
    for name in parser_selection.TOOL_PARSERS:
        assert ParserManager.get_tool_parser(name, enable_auto_tools=True)
    for name in parser_selection.REASONING_PARSERS:
        assert ParserManager.get_reasoning_parser(name)


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("<|im_start|>{{ content }}", None, None),
        ("<tool_call>{{ call }}", "hermes", None),
        ("<tool_call><function={{ name }}", "qwen3_coder", None),
        ("<tool_call> {% if enable_thinking is false %}<think></think>", "hermes", "qwen3"),
        ("{% if add_generation_prompt %}assistant<think>{% endif %}", None, "deepseek_r1"),
        # <think> occurs only in earlier turns, so the model itself does not reason.
        ("<think>{{ old }}</think>{% if add_generation_prompt %}assistant", None, None),
    ],
)
def test_choose_parsers_matches_template_markers(template, tools, reasoning):
    assert parser_selection.choose_parsers(template, []) == (tools, reasoning, [])


def test_parser_flags_override_template():
    args = ["--tool-call-parser=pythonic", "--block-size", "32", "--enable-auto-tool-choice"]
    assert parser_selection.choose_parsers("<tool_call>", args) == (
        "pythonic",
        None,
        ["--block-size", "32"],
    )
