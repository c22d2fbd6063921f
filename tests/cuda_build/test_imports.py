"""The runtime beside vLLM's CUDA build."""

import importlib
import sys
from pathlib import Path

import pytest
from vllm.parser.parser_manager import ParserManager

import llm_runtime
from llm_runtime.engines.vllm import parser_selection

ROOT = Path(llm_runtime.__file__).parent
MODULE_NAMES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.rglob("*.py"))
    if not path.is_relative_to(ROOT / "engines/vllm/cpu")
]


def test_runtime_imports_without_cpu_package():
    assert sys.version_info[:2] == (3, 12)
    for name in ["llm_cli.run", *MODULE_NAMES]:
        importlib.import_module(name)
    assert "llm_runtime.engines.vllm.cpu" not in sys.modules


@pytest.mark.parametrize("name", parser_selection.TOOL_PARSERS)
def test_tool_parser_exists(name):
    assert ParserManager.get_tool_parser(name, enable_auto_tools=True)


@pytest.mark.parametrize("name", parser_selection.REASONING_PARSERS)
def test_reasoning_parser_exists(name):
    assert ParserManager.get_reasoning_parser(name)
