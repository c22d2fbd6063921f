"""vLLM's own server, with the project's plugin."""

import pytest
import requests
from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.servers import build_user_messages
from tests.support.vllm_server import start_vllm_server


@pytest.fixture(scope="module")
def parse_flags(smollm):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--lora-modules", nargs="+")  # the server adds this one, not the engine
    return lambda flags: AsyncEngineArgs.from_cli_args(
        parser.parse_args(["--model", str(smollm), *flags.split()])
    )


def test_plugin_keeps_defaults_without_its_flags(parse_flags):
    args = parse_flags("")
    assert (args.speculative_config, args.scheduler_cls, args.quantization) == (None, None, None)


def test_plugin_ignores_obsolete_flags_with_warning(parse_flags, caplog):
    assert parse_flags(
        "--swap-space 4 --disable-log-requests --max-seq_len-to-capture 8"
    ) == parse_flags("")
    assert [message.split()[0] for message in caplog.messages if "is ignored" in message] == [
        "--disable-log-requests",
        "--swap-space",
        "--max-seq-len-to-capture",
    ]


@pytest.mark.parametrize(
    ("flags", "expected_slots"),
    [("", (3, None)), ("--max-cpu-loras 2", (3, 3)), ("--max-loras 8", (8, None))],
)
def test_last_lora_slot_stays_empty_for_base_model_requests(parse_flags, flags, expected_slots):
    args = parse_flags(f"--enable-lora --lora-modules sql=/sql law=/law {flags}")
    assert (args.max_loras, args.max_cpu_loras) == expected_slots


def test_plugin_maps_legacy_flags_to_speculative_config(parse_flags):
    args = parse_flags(
        "--speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 4"
    )
    assert args.speculative_config == {
        "method": "ngram",
        "model": "ngram",
        "num_speculative_tokens": 5,
        "prompt_lookup_max": 4,
    }
    assert parse_flags("--use-lookahead").speculative_config["num_speculative_tokens"] == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantization-param-path scales.json", "use --kv-cache-dtype fp8"),
        ("--num-speculative-tokens 5", "need --use-lookahead"),
        ("--use-lookahead --num-speculative-tokens 0", "from 1 up to 64"),
        ("--use-lookahead --speculative-model [ngram]", "remove one"),
    ],
)
def test_plugin_rejects_invalid_flags_with_recommendation(parse_flags, flags, message):
    with pytest.raises(SystemExit, match=message):
        parse_flags(flags)


def test_documented_command_serves_with_lookahead(smollm):
    flags = (
        f"--model {smollm} --served-model-name model --trust-remote-code --quantization ifq "
        "--use-v2-block-manager --use-lookahead --num-speculative-tokens 6"
    )
    with start_vllm_server(flags) as url:
        text = "The old bridge was closed in March because its iron had rusted through."
        body = {
            "model": "model",
            "messages": build_user_messages(f"Copy this text exactly:\n\n{text}"),
        }
        body |= {"temperature": 0, "max_tokens": 24}
        completion = requests.post(f"{url}/v1/chat/completions", json=body, timeout=120).json()
        assert "old bridge was closed in March" in completion["choices"][0]["message"]["content"]
        lines = requests.get(f"{url}/metrics", timeout=30).text.splitlines()
        (line,) = [x for x in lines if x.startswith("vllm:spec_decode_num_accepted_tokens_total")]
        assert float(line.split()[-1]) > 0
