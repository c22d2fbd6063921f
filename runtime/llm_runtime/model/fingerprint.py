"""A digest of the files and settings that affect completions.

Runtimes with equal fingerprints can resume each other's streams.
"""

import hashlib
import os

from llm_core.model_files.fingerprint import FINGERPRINT_VARIABLE, PinnedFiles
from llm_core.sizing.quantization import may_load_smoothquant
from llm_runtime.model.model_files import ModelFiles

# Paths, addresses, access control and limits. Any other setting may affect a completion.
_EXCLUDED_SETTINGS = {
    "model_path",
    "base_model_path",
    "adapter",
    "adapters_file",
    "host",
    "port",
    "public_port",
    "leader_host",
    "leader_port",
    "group_secret",
    "router_token_file",
    "api_keys",
    "api_keys_dir",
    "share_cache_across_keys",
    "moderation_url",
    "moderation_api_key",
    "worker_num",
    "limit_worker_concurrency",
    "max_waiting",
    "stall_timeout",
    "model_repository",
    "max_loaded_models",
    "model_cache_gib",
    "model_time_slice",
    "max_kv_cache_bytes",
}


def compute_resume_fingerprint(files: ModelFiles, chat_template: str) -> str:
    settings = files.settings.model_dump_json(exclude=_EXCLUDED_SETTINGS)
    hash_input = [
        files.name,
        settings,
        chat_template,
        sorted((name, adapter.fingerprint) for name, adapter in files.adapters.items()),
        _get_files_fingerprint(files),
    ]
    return hashlib.sha256(ascii(hash_input).encode()).hexdigest()[:32]


def _get_files_fingerprint(files: ModelFiles) -> str:
    """Return the pinned fingerprint, which startup verifies, if it covers `files`. Else hash."""
    directories = [files.tokenizer_directory, files.base_directory]
    pinned_fingerprint = os.environ.get(FINGERPRINT_VARIABLE)
    if pinned_fingerprint and {*directories} <= {*PinnedFiles.from_environ(os.environ).directories}:
        return pinned_fingerprint
    return PinnedFiles(
        list(dict.fromkeys(directories)),
        includes_smoothquant=may_load_smoothquant(files.settings.quantization),
    ).compute_fingerprint()
