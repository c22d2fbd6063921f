"""The project's flags in vLLM's own server, and the project's use of vLLM's parsers."""

import pytest
import transformers
from vllm import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from llm_runtime.engines.vllm.parser_selection import ParserNames
from llm_runtime.engines.vllm.parsers import VllmParserFactory


@pytest.fixture(scope="module")
def build_config(model_directory):
    load_general_plugins()
    parser = make_arg_parser(FlexibleArgumentParser())

    def build(flags):
        namespace = parser.parse_args(["--model", str(model_directory), *flags.split()])
        return AsyncEngineArgs.from_cli_args(namespace).create_engine_config()

    return build


def test_documented_flags_enable_quantization_and_lookahead(build_config):
    config = build_config(
        "--quantization ifq --use-v2-block-manager --use-lookahead --num-speculative-tokens 6"
    )
    speculative_config = config.speculative_config
    assert config.quant_config.get_name() == "ifq"
    assert (speculative_config.method, speculative_config.num_speculative_tokens) == ("suffix", 6)


def test_legacy_flags_are_accepted(build_config):
    assert build_config("--swap-space 4 --disable-log-requests").speculative_config is None


def test_legacy_speculative_flags_select_ngram(build_config):
    flags = "--speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 4"
    assert build_config(flags).speculative_config.prompt_lookup_max == 4


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parser_separates_reasoning_and_tool_call(model_directory, tool_choice):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    body = {
        "messages": [{"role": "user", "content": "Weather in Paris?"}],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": parameters}}],
        "tool_choice": tool_choice,
    }
    parser = VllmParserFactory(ParserNames("hermes", "qwen3", []), tokenizer).create_parser(
        body, [1], None
    )
    call = '{"name": "weather", "arguments": {"city": "Paris"}}'
    token_ids = tokenizer.encode(f"<think>Look it up.</think><tool_call>\n{call}\n</tool_call>")
    deltas = [
        parser.feed(tokenizer.decode(token_id), [token_id], is_last=index == len(token_ids))
        for index, token_id in enumerate(token_ids, 1)
    ]
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert "".join(delta.reasoning for delta in deltas) == "Look it up."
    assert "".join(delta.content for delta in deltas) == ""
    assert calls[0].name == "weather"
    assert "".join(call.arguments for call in calls) == '{"city": "Paris"}'
    assert parser.grammar or tool_choice == "auto"
