import jsonschema
import pytest
import torch
import transformers

from tests.support.oracles import load_oracle
from tests.support.servers import start_runtime

MODEL = "intfloat/e5-small-v2"
TEXTS = ["query: how do tides work", "passage: The Moon pulls on the oceans. 潮汐"]


@pytest.fixture(scope="module")
def server(engine):
    with start_runtime(MODEL, ENGINE=engine) as server:  # by its hub id
        yield server


@torch.no_grad()
def test_embeddings_match_transformers_in_both_encodings(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    for encoding in ({}, {"encoding_format": "float"}):  # the SDK defaults to base64
        sdk = server.sdk.with_options(_extra_kwargs={"_strict_response_validation": bool(encoding)})
        response = sdk.embeddings.create(model="any", input=TEXTS, **encoding)
        for text, item in zip(TEXTS, response.data, strict=True):
            mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
            assert torch.tensor(item.embedding) @ (mean / mean.norm()) == pytest.approx(1, abs=2e-3)
        assert response.usage.total_tokens == sum(len(tokenizer.encode(text)) for text in TEXTS)
        assert response.model == "e5-small-v2"


def test_embedding_response_matches_openai_schema(server):
    schema = load_oracle("openai_schemas")["schemas"]["embeddings"]
    jsonschema.validate(server.post("/v1/embeddings", {"input": "tides"}).json(), schema)


def test_embedding_model_rejects_invalid_input_and_chat(server):
    for body in ({"input": "cat " * 511}, {"input": []}, {"input": "a", "dimensions": 8}):
        assert server.post("/v1/embeddings", body).status_code == 400
    assert "/v1/embeddings" in server.post_chat().json()["error"]["message"]
    assert server.post("/v1/embeddings", {"input": "cat " * 510}).ok  # exactly the context


def get_vector(server, **body):
    response = server.post("/v1/embeddings", body)
    assert response.ok, response.text
    return response.json()["data"][0]["embedding"]


@pytest.mark.parametrize("token_ids", [[[15339, 1917]], [15339, 1917], [[15339, 100000]]])
def test_foreign_token_ids_are_rejected_with_langchain_setting(server, token_ids):
    response = server.post("/v1/embeddings", {"input": token_ids})
    assert response.status_code == 400
    assert "check_embedding_ctx_length=False" in response.json()["error"]["message"]


def test_own_token_ids_are_embedded(server):
    for options in ({}, {"add_special_tokens": False}):
        token_ids = server.post("/tokenize", {"prompt": TEXTS[0], **options}).json()["tokens"]
        expected = get_vector(server, input=TEXTS[0], **options)
        assert get_vector(server, input=[token_ids], **options) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("side", "expected"), [(None, "one two"), ("left", "three four")])
def test_truncation_keeps_special_tokens(server, side, expected):
    options = {"truncate_prompt_tokens": 4, "truncation_side": side}
    vector = get_vector(server, input="one two three four", **options)
    assert vector == pytest.approx(get_vector(server, input=expected), abs=1e-3)


@pytest.mark.parametrize("word_count", [600, 100_000])
def test_truncation_with_minus_one_uses_context_length(server, word_count):
    body = {"input": "cat " * word_count, "truncate_prompt_tokens": -1}
    assert server.post("/v1/embeddings", body).json()["usage"]["prompt_tokens"] == 512


@pytest.mark.parametrize(
    ("field", "value"),
    [("embed_dtype", "float16"), ("use_activation", False), ("truncate_prompt_tokens", 2)],
)
def test_unsupported_value_is_rejected_by_name(server, field, value):
    response = server.post("/v1/embeddings", {"input": "a", field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
