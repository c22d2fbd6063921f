import math

import pytest
import torch
import transformers

from llm_runtime.api.pair_scoring import get_activation
from tests.support.servers import download_model, start_runtime

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "潮汐 Tides follow the Moon.",
]


@pytest.fixture(scope="module")
def server(engine):
    with start_runtime(download_model(MODEL), ENGINE=engine, DTYPE="float32") as server:
        yield server


@pytest.fixture(scope="module")
def score_pair():
    """Return transformers' score of a pair, and the pair's token count."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)

    @torch.no_grad()
    def score_pair(query, document, **options):
        inputs = tokenizer([query], [document], return_tensors="pt", **options)
        return pytest.approx(model(**inputs).logits.item(), abs=1e-3), inputs.input_ids.numel()

    return score_pair


def post(server, path, **body):
    response = server.post(path, body)
    assert response.ok, response.text
    return response.json()


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_ranking_has_transformers_scores_in_descending_order(server, score_pair, path):
    response = post(server, path, query=QUERY, documents=DOCUMENTS)
    scores, token_counts = zip(*(score_pair(QUERY, text) for text in DOCUMENTS), strict=True)
    assert response["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": DOCUMENTS[index]}}
        for index in (1, 0, 2)
    ]
    assert response["usage"]["total_tokens"] == sum(token_counts)


def test_rerank_takes_document_objects_top_n_and_return_documents(server, score_pair):
    documents = [{"text": text, "title": "ignored"} for text in DOCUMENTS]
    response = post(
        server, "/v1/rerank", query=QUERY, documents=documents, top_n=1, return_documents=False
    )
    expected_score, _ = score_pair(QUERY, DOCUMENTS[1])
    assert response["results"] == [{"index": 1, "relevance_score": expected_score}]


def test_rerank_of_no_documents_is_empty(server):
    assert post(server, "/v1/rerank", query=QUERY, documents=[])["results"] == []


@pytest.mark.parametrize(
    ("first", "second"),
    [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")],
)
def test_score_pairs_one_query_or_one_for_each_document(server, score_pair, first, second):
    for queries in ([QUERY] * 3, [QUERY, "What is Berlin?", "tides"]):
        sent_queries = queries if len(set(queries)) > 1 else QUERY
        response = post(server, "/v1/score", **{first: sent_queries, second: DOCUMENTS})
        assert response["data"] == [
            {"index": index, "object": "score", "score": score_pair(*pair)[0]}
            for index, pair in enumerate(zip(queries, DOCUMENTS, strict=True))
        ]


@pytest.mark.parametrize(
    ("query", "document", "limit"),
    [
        pytest.param(QUERY, DOCUMENTS[1] * 2000, None, id="long document"),
        pytest.param(QUERY * 100, DOCUMENTS[1], None, id="long query"),
        pytest.param(QUERY * 4, DOCUMENTS[1], 16, id="both over an odd limit"),
        pytest.param(QUERY, "", None, id="empty document"),
    ],
)
def test_rerank_truncates_as_transformers_does(server, score_pair, query, document, limit):
    body = {"query": query, "documents": [document], "truncate_prompt_tokens": limit}
    response = post(server, "/v1/rerank", **body)
    actual = response["results"][0]["relevance_score"], response["usage"]["total_tokens"]
    assert actual == score_pair(query, document, truncation=True, max_length=limit or 512)


def test_query_and_document_have_their_own_token_limits(server, score_pair):
    limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 4}
    response = post(server, "/score", queries=QUERY, documents=DOCUMENTS[1], **limits)
    assert (
        response["data"][0]["score"] == score_pair("How many people", "Berlin had a population")[0]
    )


def test_special_tokens_in_a_document_stay_text(server, score_pair):
    document = "Berlin [SEP] [CLS] people"
    response = post(server, "/v1/score", queries=QUERY, documents=document)
    assert response["data"][0]["score"] == score_pair(QUERY, document, split_special_tokens=True)[0]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "x"}]}, "documents[0].text"),
        ("/v1/rerank", {"query": "a", "documents": ["b"] * 2049}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["x"]}, "rank_fields"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"]}, "queries"),
        ("/v1/score", {"queries": "a"}, "documents"),
        ("/v1/score", {"queries": "a", "documents": "cat " * 600}, "documents"),
        ("/detokenize", {"tokens": [30522]}, "tokens"),
        ("/detokenize", {"tokens": [1] * (512 * 32 + 1)}, "tokens"),
    ],
)
def test_invalid_field_is_named(server, path, body, param):
    response = server.post(path, body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_model_lists_its_task_and_other_routes_name_its_routes(server):
    assert server.get("/v1/models").json()["data"][0]["task"] == "rerank"
    for response in (server.post_chat(), server.post("/v1/embeddings", {"input": "a"})):
        assert response.status_code == 400
        assert "use /v1/rerank" in response.json()["error"]["message"]


def test_detokenize_reverses_tokenize(server):
    tokens = post(server, "/tokenize", prompt="tides follow the moon")["tokens"]
    assert post(server, "/detokenize", tokens=tokens) == {
        "prompt": "[CLS] tides follow the moon [SEP]"
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, 1 / (1 + math.e**2)),
        ({"problem_type": "regression"}, -2),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, -2),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"}, -0.964028),
    ],
)
def test_activation_follows_the_configuration(config, expected):
    assert get_activation(config)(-2.0) == pytest.approx(expected)
    assert math.isfinite(get_activation(config)(-1e30))
