"""Selects vLLM's tool-call and reasoning parsers for a model.

The chat template decides, not the architecture: fine-tunes of one base use different formats.
"""

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple

# The first parser whose markers all occur in the template is selected.
TOOL_PARSERS = {
    "seed_oss": ["<seed:tool_call>"],
    "minimax_m2": ["<minimax:tool_call>"],
    "qwen3_coder": ["<tool_call>", "<function="],
    "glm45": ["<tool_call>", "<arg_key>"],
    "hermes": ["<tool_call>"],
    "kimi_k2": ["<|tool_calls_section_begin|>"],
    "deepseek_v3": ["<｜tool▁calls▁begin｜>", "```json"],
    "deepseek_v31": ["<｜tool▁calls▁begin｜>"],
    "mistral": ["[TOOL_CALLS]"],
    "llama4_pythonic": ["<|python_start|>"],
    "llama3_json": ["<|start_header_id|>", "ipython"],
    "granite": ["<|tool_call|>"],
}
REASONING_PARSERS = {
    "seed_oss": ["<seed:think>"],
    "minimax_m2": ["<minimax:tool_call>", "<think>"],
    "glm45": ["<arg_key>", "<think>"],
    "qwen3": ["enable_thinking", "<think>"],
    "deepseek_v3": ["<｜Assistant｜>", "thinking", "<think>"],
    "deepseek_r1": ["<｜Assistant｜>", "</think>"],
}
# For a model that always reasons, the template ends the prompt with an open <think> tag.
_OPEN_THINK_TAG_PATTERN = re.compile(r"<think>(?!.*(</think>|add_generation_prompt))", re.DOTALL)


class ParserNames(NamedTuple):
    tool_call_parser: str | None
    reasoning_parser: str | None
    other_args: list[str]


def choose_parsers(template: str, engine_args: Sequence[str]) -> ParserNames:
    """Return the parsers for `template`, and `engine_args` without the parser flags.

    A parser named by a flag overrides the one that matches the template.
    """
    argument_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    argument_parser.add_argument("--tool-call-parser", "--tool_call_parser", nargs="?")
    argument_parser.add_argument("--reasoning-parser", "--reasoning_parser", nargs="?")
    argument_parser.add_argument("--enable-auto-tool-choice", action="store_true")  # always on here
    parsed_flags, other_args = argument_parser.parse_known_args(engine_args)

    def find_matching_parser(parsers: dict[str, list[str]]) -> str | None:
        matches = (
            name
            for name, markers in parsers.items()
            if all(marker in template for marker in markers)
        )
        return next(matches, None)

    fallback_reasoning_parser = "deepseek_r1" if _OPEN_THINK_TAG_PATTERN.search(template) else None
    return ParserNames(
        tool_call_parser=parsed_flags.tool_call_parser or find_matching_parser(TOOL_PARSERS),
        reasoning_parser=parsed_flags.reasoning_parser
        or find_matching_parser(REASONING_PARSERS)
        or fallback_reasoning_parser,
        other_args=other_args,
    )
