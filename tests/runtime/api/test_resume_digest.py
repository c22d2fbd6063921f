from types import SimpleNamespace

from llm_runtime.api.stream_resume import compute_resume_digest
from llm_runtime.engines.interface import AdapterRef, EngineRequest, SamplingOptions


def test_resume_digest_of_fixed_request_is_stable():
    """Replicas of different versions compare this digest before they resume a stream."""
    model = SimpleNamespace(fingerprint="0123456789abcdef" * 2)
    sampling = SamplingOptions(max_tokens=16, temperature=0.5, stop_token_ids=(2,))
    request = EngineRequest([1, 2, 3], sampling, adapter=AdapterRef("sql", "/data/sql", "0a"))
    digest = compute_resume_digest(model, [request])
    assert digest == "40278db5a8d15d8677a8cd3fed47e152"
