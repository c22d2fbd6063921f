"""ModelScope's real client, against a local server with the two routes that the store uses."""

import hashlib
import json
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, urlsplit

import pytest

from llm_core.errors import ModelError
from llm_core.model_files.fingerprint import parse_mismatch
from llm_core.model_files.transfer.user_cache import download_to_user_cache

URL = "modelscope://owner/chat@v1"
ROUTE = "/api/v1/models/owner/chat/repo"


@pytest.fixture
def site(serve_http, model_directory, read_files, monkeypatch):
    """A private repository. It redirects each download to a CDN on another host name."""
    site = SimpleNamespace(files=read_files(model_directory), cdn_headers=[], supports_ranges=True)

    def list_entries():
        for name, content in site.files.items():
            digest = hashlib.sha256(content).hexdigest()
            yield {"Path": name, "Type": "blob", "Size": len(content), "Sha256": digest}
        yield {"Path": "docs", "Type": "tree", "Size": 0, "Sha256": ""}

    def respond_as_site(request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        if request.headers["Authorization"] != "Bearer hunter2":
            return 401, {}, b"{}"
        if query["Revision"] != "v1" or not url.path.startswith(ROUTE):
            return 404, {}, b"{}"
        if url.path == f"{ROUTE}/files":
            return 200, {}, json.dumps({"Data": {"Files": list(list_entries())}}).encode()
        return 302, {"Location": f"http://{cdn}/?name={quote(query['FilePath'])}"}, b""

    def respond_as_cdn(request):
        site.cdn_headers.append(str(request.headers))
        content = site.files[dict(parse_qsl(urlsplit(request.path).query))["name"]]
        if not site.supports_ranges:
            return 200, {}, content
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        headers = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        return 206, headers, content[first : last + 1]

    cdn = serve_http(respond_as_cdn).replace("127.0.0.1", "localhost")
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://{serve_http(respond_as_site)}")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "hunter2\n")
    return site


def test_repository_is_inspected_pinned_and_downloaded(
    site, model_directory, inspect, run_preflight, read_files
):
    assert inspect(URL) == inspect(model_directory)
    fingerprint = run_preflight(URL).fingerprint
    directory = download_to_user_cache(URL, include_code=True, revision=fingerprint)
    assert read_files(directory) == site.files
    assert site.cdn_headers
    assert "hunter2" not in "".join(site.cdn_headers)

    site.files["tokenizer.json"] = b"[]"
    with pytest.raises(ModelError) as error:
        download_to_user_cache(URL, include_code=True, revision=fingerprint)
    assert parse_mismatch(str(error.value)) == run_preflight(URL).fingerprint != fingerprint


def test_errors_name_their_cause(site, inspect, monkeypatch):
    assert "owner/chat@master with 404" in inspect("modelscope://owner/chat").message
    assert "is not a ModelScope id" in inspect("modelscope://chat").message
    site.supports_ranges = False
    assert "does not support range requests" in inspect(URL).message
    site.files["../escaped.json"] = b"{}"
    assert "invalid path" in inspect(URL).message
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")
    assert "with 401; check the id and the revision, and give a token" in inspect(URL).message
