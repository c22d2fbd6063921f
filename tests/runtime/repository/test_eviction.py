"""A real engine whose host cache is smaller than its models."""

from tests.support.generated_task_models import write_cross_encoder
from tests.support.model_repository import count_loads
from tests.support.servers import start_runtime


def test_dropped_model_shares_no_module_with_the_others(tmp_path):
    """vLLM gives every BERT, GPT-2 and Phi in a process the same activation module."""
    for name in "abc":
        write_cross_encoder(tmp_path / name)
    settings = {"MAX_LOADED_MODELS": "1", "MODEL_CACHE_GIB": "0.008", "DTYPE": "float32"}
    with start_runtime(tmp_path, is_repository=True, **settings) as server:
        scores = []
        for name in "abca":
            body = {"model": name, "query": "word1", "documents": ["word2"]}
            response = server.post("/v1/rerank", body)
            assert response.ok, response.text
            scores.append(response.json()["results"][0]["relevance_score"])
        assert len(set(scores)) == 1  # the models have equal weights
        assert (count_loads(server, "new_engine"), count_loads(server, "disk")) == (1, 3)
