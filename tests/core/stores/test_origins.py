"""A store's origin, which decides whether two downloads may share a cached file."""

import pytest

from llm_core.model_files.stores.urls import open_store


@pytest.mark.parametrize(
    ("url", "variable"),
    [("s3://models", "AWS_ENDPOINT_URL_S3"), ("modelscope://team/chat", "MODELSCOPE_ENDPOINT")],
)
def test_origin_differs_by_endpoint(monkeypatch, url, variable):
    origins = set()
    for endpoint in ("http://127.0.0.1:1", "http://127.0.0.1:2"):
        monkeypatch.setenv(variable, endpoint)
        origins.add(open_store(url).origin)
    assert len(origins) == 2


@pytest.mark.parametrize("url", ["oci://localhost:1/{}:{}", "modelscope://team/{}@{}"])
def test_origin_differs_by_repository_but_not_by_revision(url):
    origin = open_store(url.format("chat", "v1")).origin
    assert open_store(url.format("chat", "v2")).origin == origin
    assert open_store(url.format("code", "v1")).origin != origin
