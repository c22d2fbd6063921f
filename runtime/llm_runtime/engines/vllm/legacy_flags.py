"""Accepts the flags of vLLM 0.4.2 that later releases removed, for existing start commands."""

import argparse
import logging
from typing import Any

from llm_core.errors import SettingError

log = logging.getLogger(__name__)

_IGNORED_SWITCHES = {
    "--use-v2-block-manager": "there is only one block manager now",
    "--disable-log-requests": "requests are not logged by default",
    "--engine-use-ray": "the engine always has a process of its own",
    "--worker-use-ray": "workers need no Ray; see --distributed-executor-backend",
}
_IGNORED_OPTIONS = {
    "--device": "the vLLM build determines the device",
    "--swap-space": "preempted requests are recomputed",
    "--scheduler-delay-factor": "prefill is chunked and batched with decoding",
    "--num-lookahead-slots": "the draft length determines the slot count",
    "--guided-decoding-backend": "it is selected automatically; see --structured-outputs-config",
    "--lora-extra-vocab-size": "adapters use their base model's vocabulary",
    **dict.fromkeys(
        ["--max-context-len-to-capture", "--max-seq-len-to-capture"],
        "CUDA graphs cover every length",
    ),
    **dict.fromkeys(
        ["--tokenizer-pool-size", "--tokenizer-pool-type", "--tokenizer-pool-extra-config"],
        "tokenizing runs in threads",
    ),
    **dict.fromkeys(
        ["--image-input-type", "--image-token-id", "--image-input-shape", "--image-feature-size"],
        "the model's config determines this",
    ),
}
_REJECTED_OPTIONS = {
    "--quantization-param-path": "use --kv-cache-dtype fp8 with a checkpoint that holds its scales",
}
# These became keys of --speculative-config.
_DRAFT_OPTIONS = {
    "--speculative-model": ("model", str),
    "--num-speculative-tokens": ("num_speculative_tokens", int),
    "--speculative-max-model-len": ("max_model_len", int),
    "--ngram-prompt-lookup-max": ("prompt_lookup_max", int),
    "--ngram-prompt-lookup-min": ("prompt_lookup_min", int),
}


def add_legacy_flags(parser: argparse.ArgumentParser) -> None:
    # A release may bring a flag back, as 0.36 did --disable-log-requests. vLLM's definition wins.
    parser._optionals.conflict_handler = "resolve"
    group = parser.add_argument_group("Flags of vLLM 0.4.2")
    for flag, reason in (_IGNORED_SWITCHES | _IGNORED_OPTIONS).items():
        action = "store_true" if flag in _IGNORED_SWITCHES else "store"
        group.add_argument(flag, dest=flag, action=action, help=f"Ignored: {reason}.")
    for flag, replacement in _REJECTED_OPTIONS.items():
        group.add_argument(flag, dest=flag, help=f"Rejected: {replacement}.")
    for flag, (key, value_type) in _DRAFT_OPTIONS.items():
        group.add_argument(
            flag, dest=flag, type=value_type, help=f"Sets {key} in --speculative-config."
        )


def parse_legacy_flags(namespace: argparse.Namespace) -> dict[str, Any]:
    """Return the speculative config that the legacy flags set.

    Logs a warning for each ignored flag, and raises `SettingError` for a rejected one.
    """
    provided_flags = {k: v for k, v in vars(namespace).items() if v is not None and v is not False}
    for flag, replacement in _REJECTED_OPTIONS.items():
        if flag in provided_flags:
            raise SettingError(f"{flag} was removed from vLLM; {replacement}")
    for flag, reason in (_IGNORED_SWITCHES | _IGNORED_OPTIONS).items():
        if flag in provided_flags:
            log.warning("%s is ignored: %s", flag, reason)
    return {
        key: provided_flags[flag]
        for flag, (key, _) in _DRAFT_OPTIONS.items()
        if flag in provided_flags
    }
