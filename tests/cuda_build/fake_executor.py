"""An executor with no model, for vLLM's real scheduler. Each token is followed by the next id."""

from concurrent.futures import Future
from unittest import mock

import numpy as np
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

NAN_TOKEN_ID = 999  # the logits that follow it are not finite
_KV_CACHE_BYTES = 2**24


def get_logprob(token_id):
    return -token_id / 1024


class FakeWorker:
    device = "cuda:0"

    def __init__(self, config):
        self.config = config
        self.adapter_names = []
        self.removed_lora_ids = []
        self.adapter_names_by_request = {}
        self._requests = {}
        self._last_token_ids = {}
        self._computed_counts = {}

    def get_kv_cache_layer_configs(self):
        model = self.config.model_config
        spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=64, dtype=model.dtype)
        return {"model.layers.0.self_attn.attn": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC", "LBHNC"]

    def extensible_kv_cache_unsupported_reason(self):
        return "there is no device"

    def determine_available_memory(self):
        return _KV_CACHE_BYTES

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def add_lora(self, request):
        self.adapter_names.append(request.lora_name)
        return True

    def remove_lora(self, lora_id):
        self.removed_lora_ids.append(lora_id)
        return True

    def take_draft_token_ids(self):
        return DraftTokenIds([], [])

    def execute_model(self, step):
        for request in step.scheduled_new_reqs:
            self._requests[request.req_id] = request
            self._last_token_ids[request.req_id] = request.prefill_token_ids[-1]
            self._computed_counts[request.req_id] = request.num_computed_tokens
            adapter = request.lora_request
            self.adapter_names_by_request[request.req_id] = adapter and adapter.lora_name
        self._step = step
        return None if step.total_num_scheduled_tokens else ModelRunnerOutput([])

    def sample_tokens(self, grammar_output):
        request_ids = list(self._step.num_scheduled_tokens)
        nan_counts = {id_: int(self._last_token_ids[id_] == NAN_TOKEN_ID) for id_ in request_ids}
        sampled = [self._sample(request_id, grammar_output) for request_id in request_ids]
        token_ids = np.array(
            [[token_id, token_id] for tokens in sampled for token_id in tokens]
        ).reshape(-1, 2)
        offsets = np.cumsum([0, *map(len, sampled)]).tolist()
        logprobs = LogprobsLists(token_ids, get_logprob(token_ids), token_ids[:, 0], offsets)
        return ModelRunnerOutput(request_ids, sampled, logprobs, num_nans_in_logits=nan_counts)

    def _sample(self, request_id, grammar_output):
        """Accept every draft. Under a grammar, take the lowest token id that it allows."""
        self._computed_counts[request_id] += self._step.num_scheduled_tokens[request_id]
        if self._computed_counts[request_id] < len(self._requests[request_id].prefill_token_ids):
            return []
        if grammar_output and request_id in grammar_output.structured_output_request_ids:
            bits = np.unpackbits(
                grammar_output.grammar_bitmask[0].view(np.uint8), bitorder="little"
            )
            return [int(bits.argmax())]
        count = 1 + len(self._step.scheduled_spec_decode_tokens.get(request_id, ()))
        first = self._last_token_ids[request_id] + 1
        self._last_token_ids[request_id] += count
        return list(range(first, first + count))

    def _ignore(self, *args):
        return None

    disable_extensible_kv_cache = set_kv_cache_layout = initialize_from_config = _ignore
    get_kv_connector_handshake_metadata = notify_kv_cache_ready = _ignore
    update_max_model_len = shutdown = _ignore


class FakeExecutor(Executor):
    supports_pp = True

    def _init_executor(self):
        self.worker = FakeWorker(self.vllm_config)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if callable(method):
            with mock.patch("torch.cuda.mem_get_info", return_value=(77 * 2**30, 80 * 2**30)):
                return [method(self.worker, *args)]
        result = getattr(self.worker, method)(*args, **kwargs or {})
        if not non_block:
            return [result]
        future = Future()
        future.set_result(result)
        return [future]

    def check_health(self):
        pass

    @classmethod
    def supports_async_scheduling(cls):
        return True
